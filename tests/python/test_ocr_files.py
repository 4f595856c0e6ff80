"""Files as people save them are read as they look, and damaged ones are named."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import scull
from scull.ocr import Reader
from tools.harness.printed import page_of

PAGE = page_of(["Harbour 41"], 24, 203)
GREY = PAGE.convert("L")
BILEVEL = GREY.convert("1", dither=Image.Dither.NONE)
WIDE = Image.fromarray(np.asarray(GREY).astype("u2") * 257)


@pytest.fixture(scope="module")
def reader(needed):
    return Reader(needed("ppocrv6-det-onnx"), needed("ppocrv6-rec-onnx"), threads=1)


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def seen(reader, file, **settings):
    """The pixels that the models get."""
    pages = reader.read(file, draw=True, text_det_thresh=1.0, **settings)
    return [np.asarray(Image.open(io.BytesIO(page.drawing))).astype(int) for page in pages]


def assert_looks_like(pixels, picture, error=0):
    expected = np.asarray(picture.convert("RGB"))
    assert pixels.shape == expected.shape
    assert np.abs(pixels - expected).mean() <= error


FILL_ORDER, T4_OPTIONS, PHOTOMETRIC = 266, 292, 262
FILES = {
    "png": (PAGE, "PNG", {}, 0),
    "grey png": (GREY, "PNG", {}, 0),
    "palette png": (PAGE.quantize(), "PNG", {}, 0),
    "bilevel png": (BILEVEL, "PNG", {}, 0),
    "jpeg": (PAGE, "JPEG", {"quality": 95}, 1.5),
    "progressive jpeg": (PAGE, "JPEG", {"quality": 95, "progressive": True}, 1.5),
    "grey jpeg": (GREY, "JPEG", {"quality": 95}, 1),
    "cmyk jpeg": (PAGE.convert("CMYK"), "JPEG", {"quality": 95}, 1.5),
    "rgb jpeg": (PAGE, "JPEG", {"quality": 95, "keep_rgb": True}, 1.5),
    "webp": (PAGE, "WEBP", {"quality": 95}, 2),
    "lossless webp": (PAGE, "WEBP", {"lossless": True}, 0),
    "bmp": (PAGE, "BMP", {}, 0),
    "bilevel bmp": (BILEVEL, "BMP", {}, 0),
    "tiff": (PAGE, "TIFF", {}, 0),
    "big tiff": (PAGE, "TIFF", {"big_tiff": True}, 0),
    "lzw tiff": (PAGE, "TIFF", {"compression": "tiff_lzw"}, 0),
    "deflate tiff": (GREY, "TIFF", {"compression": "tiff_adobe_deflate"}, 0),
    "cmyk tiff": (PAGE.convert("CMYK"), "TIFF", {}, 0),
    "palette tiff": (PAGE.quantize(), "TIFF", {"compression": "tiff_lzw"}, 0),
    "jpeg tiff": (PAGE, "TIFF", {"compression": "jpeg", "quality": 95}, 1.5),
    "ycbcr jpeg tiff": (PAGE.convert("YCbCr"), "TIFF", {"compression": "jpeg", "quality": 95}, 2),
    "bilevel tiff": (BILEVEL, "TIFF", {"compression": "packbits"}, 0),
    "group 4": (BILEVEL, "TIFF", {"compression": "group4", "strip_size": 500}, 0),
    "group 4, white first": (
        BILEVEL,
        "TIFF",
        {"compression": "group4", "tiffinfo": {PHOTOMETRIC: 0}},
        0,
    ),
    "group 3": (BILEVEL, "TIFF", {"compression": "group3", "tiffinfo": {FILL_ORDER: 2}}, 0),
    "group 3 in 2-D": (BILEVEL, "TIFF", {"compression": "group3", "tiffinfo": {T4_OPTIONS: 5}}, 0),
    "huffman": (BILEVEL, "TIFF", {"compression": "tiff_ccitt"}, 0),
}


@pytest.mark.parametrize(("picture", "kind", "options", "error"), FILES.values(), ids=FILES)
def test_a_format(reader, picture, kind, options, error):
    assert_looks_like(*seen(reader, saved(picture, kind, **options)), picture, error)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits(reader, kind):
    assert_looks_like(*seen(reader, saved(WIDE, kind)), GREY)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_an_exif_orientation(reader, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = (
        saved(PAGE, kind, exif=exif, quality=95) if kind != "TIFF" else saved(PAGE, kind, exif=exif)
    )
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert_looks_like(*seen(reader, file), upright, 1)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("ink", ["black", "white"])
def test_text_on_a_transparent_ground(reader, kind, mode, ink):
    picture = Image.new(mode, PAGE.size, ink)
    picture.putalpha(ImageOps.invert(GREY))
    expected = GREY if ink == "black" else ImageOps.invert(GREY)
    assert_looks_like(*seen(reader, saved(picture, kind, lossless=True)), expected)


def test_a_fax_gets_square_pixels(reader):
    squashed = BILEVEL.resize((PAGE.width, PAGE.height // 2))
    file = saved(squashed, "TIFF", compression="group3", dpi=(200, 100))
    assert_looks_like(*seen(reader, file), BILEVEL, 6)


@pytest.mark.parametrize("kind", ["TIFF", "PDF"])
def test_the_pages_of_a_document_come_in_order(reader, kind):
    words = ["Harbour", "Copper", "Timber", "Station"]
    first, *rest = (
        page_of([word], 24, 200).convert(m)
        for word, m in zip(words, ["RGB", "L", "1", "CMYK"], strict=True)
    )
    pages = reader.read(saved(first, kind, save_all=True, append_images=rest, resolution=144))
    assert [(page.page_index, page.text) for page in pages] == list(enumerate(words))


def pdf(content, page="/MediaBox [0 0 150 50]", extra=b""):
    font = "/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"
    resources = f"/Resources << {font} /XObject << /I 5 0 R >> >>"
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"<< /Type /Page /Parent 2 0 R {page} /Contents 4 0 R {resources} >>".encode(),
        b"<< /Length %d >>\nstream\n%s\nendstream" % (len(content), content),
        extra or b"null",
    ]
    file, table = b"%PDF-1.4\n", b"xref\n0 6\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    return file + table + b"trailer\n<< /Size 6 /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF" % len(file)


def test_a_pdfs_own_text_is_drawn_upright_at_the_resolution(reader):
    turned = pdf(
        b"BT /F 14 Tf 0 1 -1 0 30 20 Tm (Copper 96) Tj ET", "/MediaBox [0 0 50 150] /Rotate 90"
    )
    (page,) = reader.read(turned)
    assert (page.page_index, page.text) == (0, "Copper 96")
    assert seen(reader, turned, pdf_dpi=216)[0].shape == (150, 450, 3)


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return (
        saved(GREY, "PNG")[:12]
        + header
        + struct.pack(">I", zlib.crc32(header))
        + saved(GREY, "PNG")[33:]
    )


def picture_in_pdf(side, code=b"DCTDecode"):
    entries = (
        b"/Subtype /Image /Width %d /Height %d /ColorSpace /DeviceGray /BitsPerComponent 8"
        % (side, side)
    )
    return pdf(
        b"50 0 0 50 0 0 cm /I Do",
        extra=b"<< %s /Filter /%s /Length 4 >>\nstream\njunk\nendstream" % (entries, code),
    )


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "it is empty"),
        (b"<html>Sign in</html>", "it is no JPEG"),
        (saved(PAGE, "GIF"), "it is no JPEG"),
        (png_header(60_000, 60_000), "60000 x 60000 has more than 180000000 pixels"),
        (png_header(600_000, 1), "longer than 500000"),
        (picture_in_pdf(50_000), "50000 x 50000 has more"),
        (picture_in_pdf(50), "page 1: a picture on it cannot be decoded"),
        (pdf(b"", "/MediaBox [0 0 900000 900000]"), "too large"),
        (b"%PDF-1.4 and no more", "PDF file is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(reader, file, message):
    with pytest.raises(scull.Error, match=f"input 0.*{message}"):
        reader.read(file)


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_or_past_the_limit_is_refused_and_no_damage_panics(reader, name):
    picture, kind, options, _ = FILES[name]
    file, draw = saved(picture, kind, **options), random.Random(0)
    with pytest.raises(scull.Error, match="input 0"):
        reader.read(file[: len(file) * 2 // 3])
    with pytest.raises(scull.Error, match="max_pixels"):
        reader.read(file, max_pixels=PAGE.width * PAGE.height - 1)
    damaged, errors = [bytearray(file) for _ in range(30)], []
    for copy in damaged:
        copy[draw.choice([draw.randrange(200), -draw.randrange(200)]) % len(copy)] = draw.randrange(
            256
        )
    small = {"text_det_limit_type": "max", "text_det_limit_side_len": 32, "text_det_thresh": 1.0}
    reader.read(damaged, on_error=errors.append, max_pixels=10**6, **small)
    assert [error for error in errors if "unexpectedly" in str(error)] == []
