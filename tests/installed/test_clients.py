"""Unmodified programs that were written for Paddle, in an environment without it."""

import json

import pytest
from PIL import Image

from tools.harness.cache import REPOSITORY
from tools.harness.clients import client_packages, rapidocr
from tools.harness.ocr_folders import described_folder
from tools.harness.samples import PAGE_LINES

SECOND_LINE = "Let us first determine markers of the coins and the"
PADDLEOCR = """
import json, sys
from paddleocr import TextDetection, TextRecognition
options = {"enable_mkldnn": False} if "--no-onednn" in sys.argv else {}
det, rec = "PP-OCRv4_mobile_det", "PP-OCRv4_mobile_rec"
detect = TextDetection(model_name=det, model_dir=det, **options)
recognise = TextRecognition(model_name=rec, model_dir=rec, **options)
(found,), (read,) = detect.predict(sys.argv[1]), recognise.predict("line.png")
print(json.dumps([found["dt_polys"].tolist(), read["rec_text"]]))
"""


@pytest.mark.usefixtures("client_python", "paddle_python")
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_rapidocr_reads_what_it_reads_on_paddle(needed, tmp_path, request, device):
    if device == "gpu":
        request.getfixturevalue("gpu")
    page = needed("pictures/page.png")
    Image.open(page).rotate(180).save(tmp_path / "upside down.png")
    pictures = [page, tmp_path / "upside down.png", needed("pictures/text.png")]
    options = ["--gpu"] if device == "gpu" else []
    with rapidocr(None, *options) as ours, rapidocr("peers") as theirs:
        texts = [ours.read(picture)[0] for picture in pictures]
        assert texts == [theirs.read(picture)[0] for picture in pictures]
    assert texts[0][1] == SECOND_LINE


@pytest.mark.parametrize("suffix", ["", "-pir"], ids=["legacy", "pir"])
def test_paddleocr_finds_and_reads_the_same(
    client_python, paddle_python, run, needed, tmp_path, suffix
):
    det, rec = (needed(f"ppocrv4-{name}{suffix}", "make_models.py") for name in ("det", "rec"))
    described_folder(det, tmp_path / "PP-OCRv4_mobile_det")
    described_folder(rec, tmp_path / "PP-OCRv4_mobile_rec")
    page = needed("pictures/page.png")
    Image.open(page).crop(PAGE_LINES[1]).save(tmp_path / "line.png")
    (tmp_path / "read.py").write_text(PADDLEOCR)
    offline = {"PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": True, "HF_HUB_OFFLINE": 1, "HOME": tmp_path}
    ours = run(client_python, "-m", "scull.dropin", "read.py", page, **offline)
    # Paddle 3.3 refuses PIR detection models with oneDNN on.
    offline |= {"PYTHONPATH": client_packages()}
    theirs = run(paddle_python, "read.py", page, "--no-onednn", **offline)
    polygons, text = json.loads(ours.splitlines()[-1])
    assert [polygons, text] == json.loads(theirs.splitlines()[-1])
    assert polygons
    assert text == SECOND_LINE


@pytest.mark.parametrize("version", ["v4", "v6"])
@pytest.mark.usefixtures("paddle_python")
def test_scull_ocr_reads_what_paddleocr_reads(client_python, run, needed, tmp_path, version):
    page = Image.open(needed("pictures/page.png"))
    for angle in (0, 3, -8, -90):
        turned = page.rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor=200)
        turned.resize((2 * turned.width, 2 * turned.height)).save(tmp_path / f"{angle}.png")
    script = REPOSITORY / "scripts/ocr_benchmark.py"
    figures = json.loads(run(client_python, script, tmp_path, f"--version={version}", "--threads"))
    # These are the lines that PaddleOCR finds: 15 with v4.
    assert figures["lines"] >= 12
    assert figures["same"] >= 0.98
