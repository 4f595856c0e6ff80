"""Lays a PP-OCR model out as PaddleOCR's own downloads are."""

import json
import shutil
from pathlib import Path
from typing import Any


def described_folder(source: Path, folder: Path) -> str:
    """Copies a model, and adds an inference.yml with the folder's name. JSON is YAML too."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.txt"))
    if (folder / "model.onnx").exists():
        (folder / "model.onnx").rename(folder / "inference.onnx")
    steps: list[Any] = [{"DecodeImage": {"channel_first": False, "img_mode": "BGR"}}]
    decoding: dict[str, Any]
    if (source / "dictionary.txt").exists():
        characters = (source / "dictionary.txt").read_text().removesuffix("\n").split("\n")
        steps += [{"RecResizeImg": {"image_shape": [3, 48, 320]}}]
        decoding = {"name": "CTCLabelDecode", "character_dict": characters}
    else:
        normalise = {
            "mean": [0.485, 0.456, 0.406],
            "std": [0.229, 0.224, 0.225],
            "scale": "1./255.",
        }
        steps += [{"DetResizeForTest": {"resize_long": 960}}]
        steps += [{"NormalizeImage": {**normalise, "order": "hwc"}}, {"ToCHWImage": None}]
        decoding = {"name": "DBPostProcess", "thresh": 0.3, "box_thresh": 0.6, "unclip_ratio": 1.5}
    settings = {
        "Global": {"model_name": folder.name},
        "PreProcess": {"transform_ops": steps},
        "PostProcess": decoding,
    }
    (folder / "inference.yml").write_text(json.dumps(settings, ensure_ascii=False))
    return str(folder)
