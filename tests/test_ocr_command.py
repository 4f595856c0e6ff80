"""`scull ocr`."""

import json
import os
import pty
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest
from mock_hub import Hub
from PIL import Image

from tools.harness.ocr_folders import described_folder
from tools.harness.printed import page_of


@pytest.fixture
def v6(needed):
    return [f"--{kind}={needed(f'ppocrv6-{kind}-onnx')}" for kind in ("det", "rec")]


@pytest.fixture
def ocr(scull, tmp_path):
    def call(*arguments, code=0, **variables):
        command, environment = [scull.binary, "ocr", *arguments], os.environ | variables
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == code, done.stderr
        return done

    return call


@pytest.fixture
def scans(tmp_path):
    """A folder with pictures, a document, and what else lies in folders."""
    (tmp_path / "scans/b").mkdir(parents=True)
    page_of(["Harbour", "Copper"]).save(tmp_path / "scans/a.JPG")
    page_of(["Timber"]).save(tmp_path / "scans/b/a.png")
    first, second = page_of(["Station"]), page_of(["Morning"])
    first.save(tmp_path / "scans/c.pdf", save_all=True, append_images=[second], resolution=144)
    for name in ("._a.JPG", "Thumbs.db", "notes.txt"):
        (tmp_path / "scans" / name).write_text("other")
    return tmp_path / "scans"


@pytest.mark.usefixtures("scans")
def test_text_has_headings_unless_there_is_one_page(ocr, v6, options):
    assert ocr("scans/a.JPG", *v6, *options).stdout == "Harbour\nCopper\n"
    expected = "==> scans/c.pdf, page 1 <==\nStation\n==> scans/c.pdf, page 2 <==\nMorning\n"
    assert ocr("scans/c.pdf", *v6, *options).stdout == expected


def test_a_folder_is_read_in_order_past_bad_files_and_drawn(ocr, v6, scans, tmp_path):
    (scans / "b/cut.jpg").write_bytes((scans / "a.JPG").read_bytes()[:2000])
    (scans / "photo.heic").write_text("unknown")
    (tmp_path / "empty").mkdir()
    done = ocr("scans", "missing.png", "empty", "--jsonl", "--draw=drawn", *v6, code=1)
    records = list(map(json.loads, done.stdout.splitlines()))
    assert [(page["input_path"], page["page_index"], page["rec_texts"]) for page in records] == [
        ("scans/a.JPG", None, ["Harbour", "Copper"]),
        ("scans/b/a.png", None, ["Timber"]),
        ("scans/c.pdf", 0, ["Station"]),
        ("scans/c.pdf", 1, ["Morning"]),
    ]
    assert [len(polygon) for polygon in records[0]["rec_polys"]] == [4, 4]
    assert min(records[0]["rec_scores"]) > 0.9
    errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    names = ["scans/b/cut.jpg", "scans/photo.heic", "missing.png", "empty"]
    assert [line.split(": ")[1] for line in errors[:-1]] == names
    drawn = {path.name: Image.open(path).size for path in (tmp_path / "drawn").iterdir()}
    assert set(drawn) == {f"{name}.boxes.png" for name in ("a", "a-2", "c.page1", "c.page2")}
    assert drawn["a.boxes.png"] == Image.open(scans / "a.JPG").size


def test_a_files_name_stays_text(ocr, v6, tmp_path):
    names = ['\x1b[2J\n"é.png', os.fsdecode(b"\xff.png")]
    for name in names:
        page_of(["Timber"]).save(tmp_path / name)
    assert "\x1b" not in ocr(*names, *v6).stdout
    assert json.loads(ocr(names[0], "--jsonl", *v6).stdout)["input_path"] == names[0]


@pytest.mark.usefixtures("scans")
def test_thresholds_have_paddleocrs_names_and_are_checked_before_any_download(ocr, v6):
    assert ocr("scans/a.JPG", "--text_det_box_thresh", "1", *v6).stdout == ""
    refused = ocr("scans", "--text-det-thresh=NaN", code=1, HF_HUB_OFFLINE="1")
    assert "text_det_thresh must be from 0 to 1" in refused.stderr


def test_a_long_job_shows_its_progress_and_ends_when_its_reader_does(scull, v6, scans):
    terminal, other_end = pty.openpty()
    command = [scull.binary, "ocr", "--threads=1", *v6, *[scans / "a.JPG"] * 2000]
    variables, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=other_end, env=variables) as job:
        os.close(other_end)
        while b"of 2000 files" not in shown:
            shown += os.read(terminal, 4096)
        job.stdout.close()
        with suppress(OSError):
            while os.read(terminal, 4096):
                pass
    os.close(terminal)
    assert job.returncode == 0


def test_official_models_come_by_name_with_their_descriptions(ocr, needed, scans, tmp_path):
    packages = {}
    for name in ("PP-OCRv6_small_det", "PP-OCRv6_small_rec"):
        folder = Path(described_folder(needed(f"ppocrv4-{name[-3:]}"), tmp_path / "hub" / name))
        packages[name] = {file.name: file.read_bytes() for file in folder.iterdir()}

    def from_repository(request):
        if request.route == "resolve":
            owner, name = request.path.split("/")[1:3]
            request.commit = hub.branches.get(name) if owner == "PaddlePaddle" else None
            request.content = hub.commits.get(request.commit, {}).get(request.file)
        return False

    variables = {
        "SCULL_CACHE_DIR": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "mock",
    }
    with closing(Hub()) as hub:
        for name, files in packages.items():
            hub.publish(files, name)
        hub.fault, variables["HF_ENDPOINT"] = from_repository, hub.url
        assert ocr(scans / "a.JPG", **variables).stdout == "Harbour\nCopper\n"
        missing = ocr(scans / "a.JPG", "--rec=PP-OCRv9_rec", code=1, **variables).stderr
        assert "hf://PaddlePaddle/PP-OCRv9_rec" in missing
    assert ocr(scans / "a.JPG", **variables | {"HF_HUB_OFFLINE": "1"}).stdout == "Harbour\nCopper\n"
