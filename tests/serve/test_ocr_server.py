"""PaddleX's `POST /ocr`, and the page at `/`."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import threading
import urllib.request
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from PIL import Image

from tools.harness.printed import page_of


@pytest.fixture
def reading(start, needed):
    models = [f"--{kind}={needed(f'ppocrv6-{kind}-onnx')}" for kind in ("det", "rec")]
    return partial(start, "--ocr", *models)


def encoded(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.copy().save(file, kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def post(server, file, **fields):
    status, text = server.call("/ocr", {"file": file, **fields})
    answer = json.loads(text)
    assert (answer["errorCode"], bool(answer["logId"])) == (0 if status == 200 else status, True)
    return answer


def texts(answer):
    return [page["prunedResult"]["rec_texts"] for page in answer["result"]["ocrResults"]]


def test_a_picture_gets_paddlexs_fields(reading, options):
    server, picture = reading(*options, "-v"), page_of(["Harbour", "Copper"])
    answer = post(server, encoded(picture), fileType=1, logId="mine", useDocUnwarping=False)
    assert (texts(answer), answer["logId"], answer["errorMsg"]) == (
        [["Harbour", "Copper"]],
        "mine",
        "Success",
    )
    assert answer["result"]["dataInfo"] == {
        "width": picture.width,
        "height": picture.height,
        "type": "image",
    }
    (page,) = answer["result"]["ocrResults"]
    fields = "model_settings dt_polys text_det_params text_type textline_orientation_angles"
    fields += " text_rec_score_thresh return_word_box rec_texts rec_scores rec_polys rec_boxes"
    assert set(page["prunedResult"]) == set(fields.split())
    assert page["prunedResult"]["text_det_params"]["thresh"] == 0.3
    for name in ("ocrImage", "inputImage"):
        shown = Image.open(io.BytesIO(base64.b64decode(page[name])))
        assert (shown.format, shown.size) == ("JPEG", picture.size)
    for exif in (b"", b"Exif\0\0MM\0*\0\0\0\x08\0\0\0\0\0\0"):
        picture.convert("RGB").save(file := io.BytesIO(), "JPEG", exif=exif)
        sent = base64.b64encode(file.getvalue()).decode()
        (page,) = post(server, sent)["result"]["ocrResults"]
        assert (page["inputImage"] == sent) == (not exif)
    wrapped = base64.encodebytes(base64.b64decode(encoded(picture))).decode()
    (page,) = post(server, wrapped, visualize=False, textRecScoreThresh=1)["result"]["ocrResults"]
    assert ([*page], len(page["prunedResult"]["dt_polys"])) == (["prunedResult"], 2)
    assert len(page["prunedResult"]["rec_polys"]) < 2
    assert not re.search("Harbour|mine", server.log())


def test_documents_orientation_and_mistakes(reading, needed):
    server = reading(
        "--max-pages=2", f"--line-orientation={needed('ppocrv4-cls')}", "--no-visualize"
    )
    first, second = page_of(["Station"]), page_of(["Morning"])
    for kind, more in ("PDF", {"resolution": 144}), ("TIFF", {}):
        answer = post(
            server, encoded(first, kind, save_all=True, append_images=[second.copy()], **more)
        )
        info = answer["result"]["dataInfo"]
        assert (texts(answer), info["type"], info["numPages"]) == (
            [["Station"], ["Morning"]],
            kind.lower(),
            2,
        )
    turned = encoded(page_of(["The harbour in the morning"]).rotate(180))
    assert texts(post(server, turned)) == [["The harbour in the morning"]]
    assert texts(post(server, turned, useTextlineOrientation=False)) != [
        ["The harbour in the morning"]
    ]
    for file, fields, code, words in [
        ("not base64!", {}, 422, "Base64"),
        ("aGVsbG8=", {}, 422, "no JPEG"),
        (turned[:400], {}, 422, ""),
        (7, {}, 422, "string"),
        (turned, {"textDetThresh": 3}, 422, "from 0 to 1"),
        (turned, {"useDocUnwarping": True}, 422, "useDocUnwarping"),
        (turned, {"useDocOrientationClassify": True}, 422, "--page-orientation"),
        (encoded(first, "PDF", save_all=True, append_images=[first] * 2), {}, 413, "2 pages"),
    ]:
        answer = post(server, file, **fields)
        assert (answer["errorCode"], words in answer["errorMsg"]) == (code, True), answer


def test_a_url_is_fetched_only_from_a_listed_host(reading, tmp_path):
    (tmp_path / "files/moved").mkdir(parents=True)
    page_of(["Timber"]).save(tmp_path / "files/a.png")
    (tmp_path / "files/large.png").write_bytes(bytes(2 << 20))
    asked = []

    class Files(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path / "files")) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{files.server_port}"
        assert post(reading(), f"http://{host}/a.png")["errorCode"] == 403
        server = reading(f"--allow-host={host}", "--max-body=1")
        assert post(server, f"http://localhost:{files.server_port}/a.png")["errorCode"] == 403
        assert texts(post(server, f"http://{host}/a.png")) == [["Timber"]]
        codes = [
            post(server, f"http://{host}/{name}")["errorCode"] for name in ("moved", "large.png")
        ]
        assert (codes, asked) == ([422, 413], ["/a.png", "/moved", "/large.png"])
        files.shutdown()


@pytest.fixture
def browser(tmp_path):
    """Sends WebDriver's commands to Chromium."""
    if not (shutil.which("chromedriver") and shutil.which("chromium")):
        pytest.skip("needs chromium and chromedriver")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    flags = [f"--{flag}" for flag in (*flags.split(), f"user-data-dir={tmp_path}/profile")]
    with subprocess.Popen(
        ["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True
    ) as driver:
        port = next(
            found[1]
            for line in driver.stdout
            if (found := re.search(r"successfully.* (\d+)", line))
        )
        root = f"http://127.0.0.1:{port}/session"

        def command(path, method="POST", **fields):
            body = json.dumps(fields).encode() if method == "POST" else None
            request = urllib.request.Request(root + path, body, method=method)
            with urllib.request.urlopen(request, timeout=120) as reply:
                return json.load(reply)["value"]

        try:
            chrome = {"goog:chromeOptions": {"binary": shutil.which("chromium"), "args": flags}}
            root += "/" + command("", capabilities={"alwaysMatch": chrome})["sessionId"]
            yield command
            command("", "DELETE")
        finally:
            driver.terminate()


def test_the_page_shows_boxes_and_text_that_stays_text(reading, browser, eventually, tmp_path):
    def read(script):
        return browser("/execute/sync", script=f"return {script}", args=[])

    def type_in(selector, text):
        (element,) = browser("/element", using="css selector", value=selector).values()
        browser(f"/element/{element}/value", text=text)

    picture, lines = tmp_path / "<img src=x>.png", ["<b>Harbour</b>", "Copper & tin"]
    page_of(lines).save(picture)
    browser("/url", url=f"http://127.0.0.1:{reading(SCULL_SERVE_TOKEN='sesame').port}/")
    type_in("#file", str(picture))
    eventually(lambda: read("!document.querySelector('#login').hidden"))
    type_in("#token", "sesame\n")
    shown = eventually(lambda: read("[...document.querySelectorAll('li')].map(it => it.innerText)"))
    assert shown == lines
    assert read("document.querySelector('#status').innerText") == "<img src=x>.png: 2 lines"
    counts = "['polygon', 'b', 'img'].map(it => document.querySelectorAll(it).length)"
    assert read(counts) == [2, 0, 0]
    assert read("document.querySelector('polygon').getBoundingClientRect().width") > 50
