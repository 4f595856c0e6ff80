"""`scull.ocr`: what is read, by which models, and how a reading ends."""

import io
import os
import pickle
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from PIL import Image

import scull
from scull.ocr import Reader
from tools.harness.ocr_folders import described_folder
from tools.harness.printed import page_of

LINES = ["Invoice 20417", "Copper and timber", "Total 96.50"]
PAGE = page_of(LINES)
PIXELS = np.asarray(PAGE)


@pytest.fixture
def v6(needed):
    return needed("ppocrv6-det-onnx"), needed("ppocrv6-rec-onnx")


@pytest.fixture
def reader(v6, device):
    return Reader(*v6, device, threads=2)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_real_scan_is_read_as_by_paddleocr(v6, device, needed, precision):
    if (device, precision) == ("cpu", "f16"):
        pytest.skip("f16 needs a GPU")
    path = needed("pictures/page.png")
    (page,) = Reader(*v6, device, precision).read(path)
    assert (page.input_path, page.page_index) == (str(path), None)
    assert page.rec_texts[:2] == [
        "Region-based segmentation",
        "Let us first determine markers of the coins and the",
    ]
    assert min(page.rec_scores[:6]) > 0.95


def test_boxes_and_scores_are_paddleocrs(needed, tmp_path, device):
    names = "PP-OCRv4_mobile_det", "PP-OCRv4_mobile_rec"
    folders = [described_folder(needed(f"ppocrv4-{name[-3:]}"), tmp_path / name) for name in names]
    (page,) = Reader(*folders, device).read(needed("pictures/page.png"))
    # As PaddleOCR 3.7 gives them.
    assert page.rec_polys == [
        [[5, 12], [291, 14], [291, 34], [5, 32]],
        [[3, 47], [378, 48], [378, 68], [3, 67]],
        [[1, 63], [379, 64], [379, 88], [1, 87]],
        [[4, 114], [173, 123], [172, 143], [3, 134]],
    ]
    assert page.rec_boxes[3] == [3, 114, 173, 143]
    assert page.rec_texts[2] == "background.These markers are pixels that we can label"
    assert page.rec_scores == pytest.approx([0.9833, 0.9383, 0.9564, 0.9704], abs=0.002)


def test_a_page_is_the_same_alone_among_others_and_from_many_threads(reader):
    others = [np.asarray(page_of(["A much longer line than any of those"] * 4, 20)), PIXELS[:70]]
    alone = [reader.read(pixels)[0] for pixels in (PIXELS, *others)]
    assert alone[0].rec_texts == LINES
    assert reader.read([PIXELS, *others] * 3) == alone * 3
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reader.read, [PIXELS, *others])) == [[page] for page in alone]


def test_bytes_files_arrays_and_pillows_pictures_are_alike(reader):
    file = io.BytesIO()
    PAGE.save(file, "PNG")
    file.seek(0)
    sources = [file.getvalue(), file, PAGE, PIXELS.astype("u2") * 257, np.asfortranarray(PIXELS)]
    expected = reader.read(PIXELS)
    assert reader.read(sources) + reader.read(PIXELS[..., ::-1], bgr=True) == expected * 6
    others = [PAGE.convert("P"), PAGE.convert("CMYK"), np.asarray(PAGE.convert("L"))]
    assert [page.rec_texts for page in reader.read(others)] == [LINES] * 3


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (900, 2), (300, 300, 3)])
def test_a_blank_page_has_no_lines(reader, shape):
    assert reader.read(np.full(shape, 255, "u1"))[0].rec_texts == []


@pytest.mark.parametrize("axis", ["down", "across"])
def test_a_long_page_is_read_in_strips_with_no_line_lost_or_doubled(reader, axis):
    lines = [f"Item {7919 * index % 1000}" for index in range(1, 25)]
    page = np.asarray(page_of(lines, 18, 128, 3))
    if axis == "across":
        lines = lines[:12]
        page = np.hstack([np.asarray(page_of([line], 18, 140)) for line in lines])
    assert reader.read(page, text_det_max_side_limit=512)[0].rec_texts == lines


def test_text_that_runs_down_the_page_is_turned(reader):
    assert sorted(reader.read(np.rot90(PIXELS, -1))[0].rec_texts) == sorted(LINES)


def test_settings_hold_for_a_reader_or_a_call(v6):
    reader = Reader(*v6, text_det_box_thresh=1.0)
    assert reader.read(PIXELS)[0].rec_texts == []
    usual = {"text_det_box_thresh": 0.6}
    narrow, wide = (reader.read(PIXELS, text_det_unclip_ratio=r, **usual)[0] for r in (1, 2))
    assert wide.rec_boxes[0][0] < narrow.rec_boxes[0][0] - 2
    assert reader.read(PIXELS, text_rec_score_thresh=1.0, **usual)[0].rec_texts == []
    assert pickle.loads(pickle.dumps(reader)).read(PIXELS)[0].rec_texts == []
    for bad in ({"text_det_thresh": 3}, {"text_det_limit_type": "x"}, {"max_pixels": -1}):
        with pytest.raises(scull.Error, match=next(iter(bad))):
            reader.read(PIXELS, **bad)
    with pytest.raises(TypeError, match="'thresh'"):
        Reader(*v6, thresh=0.5)


def test_lines_that_are_upside_down_are_turned(v6, classifier, device):
    pixels = np.vstack([PIXELS[:130], PIXELS[130:, ::-1][::-1]])
    (page,) = Reader(*v6, device, line_orientation=classifier).read(pixels)
    assert (page.rec_texts, page.textline_orientation_angles) == (LINES, [0, 0, 1])


@pytest.mark.parametrize("quarters", range(4))
def test_pages_are_turned_by_the_angle_that_a_model_tells(v6, make_model, device, quarters):
    # The model takes the darkest side of the page for its top.
    sides = np.zeros((3, 224, 224, 4), "f4")
    sides[:, :30, :, 0] = sides[:, :, -30:, 1] = sides[:, -30:, :, 2] = sides[:, :, :30, 3] = -1e-3
    nodes = [("Flatten", "x", "row"), ("MatMul", "row w", "y")]
    inputs = {"x": (TensorProto.FLOAT, ["n", 3, 224, 224])}
    model = make_model(nodes, inputs, ["y"], w=sides.reshape(-1, 4))
    upright = np.vstack([np.zeros((100, 420, 3), "u1"), PIXELS, np.full((110, 420, 3), 255, "u1")])
    (page,) = Reader(*v6, device, page_orientation=model).read(np.rot90(upright, -quarters))
    assert (page.rec_texts, page.doc_preprocessor_res) == (LINES, {"angle": 90 * quarters})


def test_an_alphabet_is_needed_and_must_fit(needed, v6):
    rec = needed("ppocrv4-rec")
    with pytest.raises(scull.Error, match="give its alphabet"):
        Reader(v6[0], rec)
    with pytest.raises(scull.Error, match="6623 characters, and its alphabet 18708"):
        Reader(v6[0], rec, alphabet=v6[1] / "dictionary.txt")
    (page,) = Reader(v6[0], rec, alphabet=rec / "dictionary.txt").read(PIXELS)
    assert page.text.replace(" ", "") == "\n".join(LINES).replace(" ", "")


def test_a_model_in_the_wrong_role_is_refused(v6, classifier, tmp_path):
    det, rec = v6
    described = described_folder(rec, tmp_path / "rec")
    for models, message in [
        ({"det": rec, "rec": rec}, "the detector .* does not make a map"),
        ({"det": described, "rec": rec}, "its PostProcess is CTCLabelDecode"),
        ({"det": det, "rec": det}, "the recogniser .* does not make scores"),
        ({"det": det, "rec": rec, "page_orientation": classifier}, "does not tell 4 angles"),
        ({"det": tmp_path / "none", "rec": rec}, "the detector .*none"),
    ]:
        with pytest.raises(scull.Error, match=message):
            Reader(**models)


def test_the_description_decides_the_normalisation(v6, tmp_path):
    shutil.copytree(v6[0], tmp_path / "det")
    steps = "PreProcess:\r\n  transform_ops:\r\n  - NormalizeImage: {mean: [0, 0, 0], std: %s}\r\n"
    (tmp_path / "det/inference.yml").write_text(steps % [1000, 1000, 1000], "utf-8-sig")
    assert Reader(tmp_path / "det", v6[1]).read(PIXELS)[0].rec_texts == []
    (tmp_path / "det/inference.yml").write_text(steps % "[1")
    with pytest.raises(scull.Error, match=r"inference\.yml"):
        Reader(tmp_path / "det", v6[1])


def test_an_error_names_its_source_and_the_rest_may_be_read(reader, tmp_path):
    sources = [b"junk", PIXELS, np.zeros((9, 9), "f4"), np.zeros((0, 9), "u1"), tmp_path / "a.png"]
    with pytest.raises(scull.Error, match="input 0: it is no JPEG"):
        reader.read(sources)
    errors = []
    assert [page.rec_texts for page in reader.read(sources, on_error=errors.append)] == [LINES]
    expected = ["input 0", "input 2: pixels must be u8", "has no pixels", "a.png: No such file"]
    assert [part in str(error) for part, error in zip(expected, errors, strict=True)] == [True] * 4


def test_the_drawing_has_the_outlines(reader):
    (page,) = reader.read(PIXELS, draw=True)
    drawn = np.asarray(Image.open(io.BytesIO(page.drawing)))
    is_changed = (drawn != PIXELS).any(2)
    assert all(is_changed[y, x] for polygon in page.rec_polys for x, y in polygon)
    assert is_changed.mean() < 0.06


def reading_threads():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        # It may have ended since the listing.
        with suppress(FileNotFoundError, ProcessLookupError):
            names.append((thread / "comm").read_text())
    return names.count("scull-ocr\n")


def test_a_reading_that_is_left_or_interrupted_ends_its_threads(reader):
    pages = reader.pages([PIXELS] * 300)
    assert next(pages).rec_texts == LINES
    assert reading_threads() == 2
    del pages
    assert reading_threads() == 0
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    with pytest.raises(KeyboardInterrupt):
        reader.read([PIXELS[:70, :200]] * 5000)
    signal.signal(signal.SIGUSR1, handler)
    assert reader.read(PIXELS)[0].rec_texts == LINES


FORK = """
import os, sys, numpy, scull
reader, pixels = scull.ocr.Reader(*sys.argv[1:], threads=2), numpy.load("page.npy")
pages = reader.pages([pixels] * 20)
expected = next(pages)
if os.fork() == 0:
    assert reader.read(pixels) == [expected]
    try:
        next(pages)
    except scull.Error as error:
        print(error, flush=True)
    os._exit(0)
print(os.wait()[1], list(pages) == [expected] * 19)
"""


def test_a_child_that_is_forked_during_a_reading_reads_too(python, v6, tmp_path):
    np.save(tmp_path / "page.npy", PIXELS[:70])
    lines = python("-c", FORK, *v6).stdout.splitlines()
    assert lines == ["these pages are being read by the parent of this process", "0 True"]
