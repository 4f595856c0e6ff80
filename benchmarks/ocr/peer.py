"""Reads pictures with one OCR program. For each path on standard input it prints a line of JSON."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tools.harness.ocr_folders import described_folder

Read = Callable[[str], list[str]]


def scull(det: Path, rec: Path, threads: int) -> Read:
    from scull.ocr import Reader

    reader = Reader(det, rec, threads=threads)
    return lambda path: reader.read(path)[0].rec_texts


def paddleocr(det: Path, rec: Path, threads: int) -> Read:
    from paddleocr import PaddleOCR

    with tempfile.TemporaryDirectory() as scratch:
        reader = PaddleOCR(
            text_detection_model_name="PP-OCRv6_small_det",
            text_detection_model_dir=described_folder(det, Path(scratch, "PP-OCRv6_small_det")),
            text_recognition_model_name="PP-OCRv6_small_rec",
            text_recognition_model_dir=described_folder(rec, Path(scratch, "PP-OCRv6_small_rec")),
            use_doc_orientation_classify=False,
            use_doc_unwarping=False,
            use_textline_orientation=False,
            engine="onnxruntime",
            engine_config={"intra_op_num_threads": threads},
        )
    return lambda path: list(reader.predict(path)[0]["rec_texts"])


def rapidocr(engine: str, det: Path, rec: Path, threads: int) -> Read:
    """Without its classifier of lines, which the others do not run either."""
    import cv2
    from rapidocr import EngineType, RapidOCR

    cv2.setNumThreads(threads)
    settings = {
        "Global.use_cls": False,
        "Global.log_level": "error",
        "Det.model_path": str(det / "model.onnx"),
        "Rec.model_path": str(rec / "model.onnx"),
        "Rec.rec_keys_path": str(rec / "dictionary.txt"),
        "Det.engine_type": EngineType(engine.removesuffix("-arena")),
        "Rec.engine_type": EngineType(engine.removesuffix("-arena")),
        "EngineConfig.onnxruntime.intra_op_num_threads": threads,
        "EngineConfig.onnxruntime.enable_cpu_mem_arena": engine.endswith("-arena"),
        "EngineConfig.openvino.inference_num_threads": threads,
    }
    reader = RapidOCR(params=settings)
    return lambda path: list(reader(path).txts or [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="scull, paddleocr, or an engine of rapidocr")
    parser.add_argument("det", type=Path)
    parser.add_argument("rec", type=Path)
    parser.add_argument("threads", type=int)
    options = parser.parse_args()
    arguments = options.det, options.rec, options.threads
    load = {"scull": scull, "paddleocr": paddleocr}.get(options.program)
    read = load(*arguments) if load else rapidocr(options.program, *arguments)
    for path in sys.stdin:
        start = time.perf_counter()
        text = read(path.removesuffix("\n"))
        print(json.dumps({"text": text, "ms": 1e3 * (time.perf_counter() - start)}), flush=True)


if __name__ == "__main__":
    main()
