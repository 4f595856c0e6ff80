"""Programs on packages that use ONNX Runtime. None of them knows of Scull.

As a script it takes one's name, the models' folder and a folder that its peer shares. For each line
of its input it makes the call once, and prints the answer and the milliseconds.
"""

import json
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Call = Callable[[], Any]
SENTENCE = "Alexa, what is the weather like by the river today? I would like to go for a walk."


def rapidocr(models: Path, _: Path) -> Call:
    from rapidocr import RapidOCR

    reader = RapidOCR()
    return lambda: [*reader(models / "pictures/page.png").txts]


def rapid_layout(models: Path, _: Path) -> Call:
    from rapid_layout import RapidLayout

    engine = RapidLayout()

    def call() -> Any:
        found = engine(str(models / "pictures/page.png"))
        return [found.class_names, np.array(found.scores), np.array(found.boxes)]

    return call


def rapid_table(models: Path, _: Path) -> Call:
    from PIL import Image, ImageDraw
    from rapid_table import RapidTable, RapidTableInput

    picture, boxes = Image.new("RGB", (484, 244), "white"), []
    draw, texts = ImageDraw.Draw(picture), tuple(f"item {index}" for index in range(24))
    for index, text in enumerate(texts):
        x, y = 2 + 120 * (index % 4), 2 + 40 * (index // 4)
        draw.rectangle((x, y, x + 120, y + 40), outline="black")
        draw.text((x + 20, y + 10), text, "black", font_size=18)
        boxes.append(np.array([[20, 10], [90, 10], [90, 30], [20, 30]]) + np.array([x, y]))
    model = models / "slanet-plus-onnx/model.onnx"
    engine = RapidTable(RapidTableInput(model_dir_or_path=model))
    read = [(np.array(boxes), texts, (1.0,) * len(texts))]
    return lambda: engine(np.array(picture), ocr_results=read).pred_htmls


def magika(models: Path, _: Path) -> Call:
    from magika import Magika

    engine = Magika()
    files = [Path(json.__file__), models / "pictures/page.png", models / "piper-onnx/voice.json"]
    return lambda: [[own.output.label, own.score] for own in engine.identify_paths(files)]


def nudenet(models: Path, _: Path) -> Call:
    from nudenet import NudeDetector

    detector = NudeDetector()
    return lambda: detector.detect(str(models / "pictures/astronaut.png"))


def ddddocr(_models: Path, _: Path) -> Call:
    from ddddocr import DdddOcr
    from PIL import Image, ImageDraw

    picture, reader = Image.new("RGB", (160, 60), "white"), DdddOcr(show_ad=False)
    ImageDraw.Draw(picture).text((12, 6), "k7m3x", "navy", font_size=42)
    return lambda: reader.classification(picture)


def piper(models: Path, _: Path) -> Call:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(models / "piper-onnx/model.onnx", models / "piper-onnx/voice.json")
    steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: np.concatenate(
        [own.audio_float_array for own in voice.synthesize(SENTENCE, steady)]
    )


def speech(models: Path, shared: Path) -> Any:
    """At 16 kHz, with silence around it. The first to ask makes it for both."""
    if not (shared / "speech.npy").exists():
        sound = piper(models, shared)()
        slower = np.interp(np.arange(0, len(sound), 22050 / 16000), np.arange(len(sound)), sound)
        np.save(shared / "speech.npy", np.pad(slower, 40000).astype(np.float32))
    return np.load(shared / "speech.npy")


def faster_whisper(models: Path, shared: Path) -> Call:
    from faster_whisper.vad import get_speech_timestamps

    sound = np.tile(speech(models, shared), 6)
    return lambda: get_speech_timestamps(sound)


def openwakeword(models: Path, shared: Path) -> Call:
    from openwakeword.model import Model

    # It starts its buffers with noise.
    np.random.seed(0)
    listener, sound = Model(), (speech(models, shared) * 20000).astype(np.int16)
    frames = sound[: len(sound) // 1280 * 1280].reshape(-1, 1280)
    return lambda: np.array([[*listener.predict(frame).values()] for frame in frames], np.float32)


def fastembed(models: Path, shared: Path) -> Call:
    from fastembed import TextEmbedding

    folder = shutil.copytree(models / "minilm-onnx", shared / "minilm", dirs_exist_ok=True)
    tokens = {"pad_token": "[PAD]"}
    settings = {"config": {}, "special_tokens_map": tokens, "tokenizer_config": tokens}
    for name, own in settings.items():
        limit = {"model_max_length": 256} if name == "tokenizer_config" else {}
        (folder / f"{name}.json").write_text(json.dumps(own | limit))
    name = "sentence-transformers/all-MiniLM-L6-v2"
    engine = TextEmbedding(name, cache_dir=str(shared), specific_model_path=str(folder))
    return lambda: np.array([*engine.embed([SENTENCE[: 20 + 4 * n] for n in range(16)])])


_ALL = rapidocr, rapid_layout, rapid_table, magika, nudenet, ddddocr, piper, faster_whisper
PROGRAMS = {own.__name__: own for own in (*_ALL, openwakeword, fastembed)}


def main() -> None:
    name, models, shared = sys.argv[1:]
    call = PROGRAMS[name](Path(models), Path(shared))
    for _ in sys.stdin:
        start = time.perf_counter()
        answer = call()
        result = {"ms": 1000 * (time.perf_counter() - start), "answer": answer}
        print(json.dumps(result, default=lambda own: own.tolist()), flush=True)


if __name__ == "__main__":
    main()
