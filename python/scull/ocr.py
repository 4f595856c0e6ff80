"""Reads the text of pictures and PDFs with PP-OCR models."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypedDict, Union

from scull import _native
from scull._errors import Error
from scull._model import FlagValue, ThreadPool, native_settings

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Page", "Reader", "Settings"]

_Name = Union[str, "os.PathLike[str]"]
_DET, _REC, _PAGE_ORIENTATION, _LINE_ORIENTATION = _native.OCR_MODELS


class Settings(TypedDict, total=False):
    """Those that begin with `text_` have the names and defaults of PaddleOCR's pipeline."""

    text_det_limit_side_len: int
    text_det_limit_type: Literal["min", "max", "resize_long"]
    text_det_max_side_limit: int
    text_det_thresh: float
    text_det_box_thresh: float
    text_det_unclip_ratio: float
    text_rec_score_thresh: float
    pdf_dpi: float
    max_pixels: int
    # Whether each page comes with its `drawing`.
    draw: bool


@dataclass
class Page:
    """One page, with PaddleOCR's fields. Each list has an entry for each line, in reading order."""

    input_path: str | None
    page_index: int | None
    rec_texts: list[str]
    rec_scores: list[float]
    rec_polys: list[list[list[int]]]
    rec_boxes: list[list[int]]
    textline_orientation_angles: list[int]
    # Under `page_orientation`, it has the `angle` by which the page was turned anticlockwise.
    doc_preprocessor_res: dict[str, int] | None = None
    # A PNG file of the page with its boxes.
    drawing: bytes | None = field(default=None, repr=False, compare=False)
    # By stage.
    seconds: dict[str, float] = field(default_factory=dict, repr=False, compare=False)

    @property
    def text(self) -> str:
        return "\n".join(filter(None, self.rec_texts))


def _raise(error: Error) -> NoReturn:
    raise error


def _anchored(name: _Name | None) -> str | None:
    """A name that means the same from any working directory."""
    if name is None:
        return None
    return str(Path(name).absolute()) if Path(name).exists() else os.fspath(name)


def _chosen(choice: bool | _Name | None, default: str) -> _Name | None:
    return default if choice is True else choice or None


def _as_source(source: Any, bgr: bool) -> Any:
    if isinstance(source, (str, os.PathLike)):
        return os.fsdecode(source)
    if isinstance(source, (bytes, bytearray, memoryview)):
        return bytes(source)
    if hasattr(source, "read"):
        return bytes(source.read())
    if not hasattr(source, "__array__") and not hasattr(source, "__array_interface__"):
        raise TypeError(f"expected a path, bytes or an array, found {type(source).__name__}")
    import numpy as np

    if "PIL.Image" in sys.modules and isinstance(source, sys.modules["PIL.Image"].Image):
        from PIL import ImageOps

        # As an array, a palette's or CMYK's numbers would pass for colours.
        picture = ImageOps.exif_transpose(source)
        is_wide = picture.mode.startswith("I;16")
        return np.asarray(picture, "u2") if is_wide else np.asarray(picture.convert("RGBA"))
    pixels = np.asarray(source)
    if bgr and pixels.ndim == 3 and pixels.shape[2] in (3, 4):
        return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    return pixels


class Reader:
    """Loaded models, which any number of threads may share. A pickle loads them again.

    A model is a file, a folder, `hf://OWNER/REPO/PATH` or the name of one of PaddleOCR's. For an
    orientation, `True` is PaddleOCR's default. `alphabet` is a file with a character on each line,
    for a recogniser that comes without them.
    """

    def __init__(
        self,
        det: _Name = _DET,
        rec: _Name = _REC,
        device: str = "cpu",
        precision: str = "f32",
        threads: int | ThreadPool | None = None,
        *,
        alphabet: _Name | None = None,
        page_orientation: bool | _Name = False,
        line_orientation: bool | _Name = False,
        flags: Mapping[str, FlagValue] | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        _native.check_ocr_settings(settings)
        models = {
            "det": _anchored(det),
            "rec": _anchored(rec),
            "alphabet": _anchored(alphabet),
            "page_orientation": _anchored(_chosen(page_orientation, _PAGE_ORIENTATION)),
            "line_orientation": _anchored(_chosen(line_orientation, _LINE_ORIENTATION)),
        }
        runtime = native_settings(device, precision, threads, flags)
        self._native = _native.OcrReader((*models.values(),), runtime)
        self._settings = settings
        self._arguments: dict[str, Any] = {**models, **settings, "flags": dict(flags or {})}
        self._arguments |= {"device": device, "precision": precision, "threads": threads}

    def read(
        self,
        source: Any,
        *,
        bgr: bool = False,
        on_error: Callable[[Error], object] = _raise,
        **settings: Unpack[Settings],
    ) -> list[Page]:
        """The pages of a file, a folder, a file's bytes, an array, or a list of those.

        An array is uint8 or uint16: grey, or RGB, and then perhaps alpha. `bgr` is for OpenCV's.
        A file or a page that cannot be read is an error that names it. If `on_error` returns, the
        rest are still read. `settings` override the reader's own.
        """
        return list(self.pages(source, bgr=bgr, on_error=on_error, **settings))

    def pages(
        self,
        source: Any,
        *,
        bgr: bool = False,
        on_error: Callable[[Error], object] = _raise,
        **settings: Unpack[Settings],
    ) -> Iterator[Page]:
        """As `read`, but gives each page once it is done, and reads only a few ahead."""
        is_many = isinstance(source, (list, tuple, Iterator)) and not hasattr(source, "read")
        sources = [_as_source(one, bgr) for one in (source if is_many else [source])]
        return _each(self._native.read(sources, self._settings | settings), on_error)

    def __copy__(self) -> Reader:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Reader:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self._arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Reader.__init__(self, **arguments)


def _each(pages: _native.OcrPages, on_error: Callable[[Error], object]) -> Iterator[Page]:
    try:
        while (outcome := pages.advance()) != (None, None):
            found, error = outcome
            if error:
                on_error(error)
            elif found:
                yield Page(**json.loads(found[0]), seconds=dict(found[1]), drawing=found[2])
    finally:
        pages.close()
