"""Whole ONNX models: those in the folder of --onnx-cases, speech, and one of over 2 GB."""

import numpy as np
import onnx
import pytest

from harness import speech
from harness.command import save_inputs
from suites import onnx_models

# A row's mean of 1e4 leaves f32 three decimal places, whichever stable method computes the norm.
ABSOLUTE_TOLERANCES = {"layernorm_large_mean": 1e-2}


def arrays(folder, prefix):
    paths = [folder / f"{prefix}_{i}.pb" for i in range(len(list(folder.glob(f"{prefix}_*.pb"))))]
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


def test_outputs_match(onnx_case, target, options, scull, tmp_path):
    if target[1] != "f32":
        pytest.skip("the expected outputs are those of f32")
    model = onnx_case / "model.onnx"
    names = [port["name"] for port in scull.report("inspect", model)["inputs"]]
    data = onnx_case / "test_data_set_0"
    inputs = save_inputs(dict(zip(names, arrays(data, "input"), strict=True)), tmp_path)

    outputs = scull.run(model, [*inputs, *options], tmp_path / "outputs")

    atol = ABSOLUTE_TOLERANCES.get(onnx_case.name, 1e-5)
    for actual, expected in zip(outputs, arrays(data, "output"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=atol, strict=True)


@pytest.fixture
def run(scull, options, models, tmp_path_factory):
    def call(name, inputs):
        model, folder = models / f"{name}-onnx" / "model.onnx", tmp_path_factory.mktemp(name)
        return scull.run(model, [*save_inputs(inputs, folder), *options], folder / "outputs")

    needed = ("piper", "whisper-encoder", "whisper-decoder")
    if not all((models / f"{name}-onnx" / "model.onnx").exists() for name in needed):
        pytest.skip("needs the models: run prepare_coverage.py whisper-decoder")
    return call


@pytest.fixture
def speak(run, models):
    def call(*scales):
        return run("piper", onnx_models.piper(onnx_models.PHONEMES, models, scales))[0].ravel()

    return call


def test_whisper_hears_what_piper_says(speak, run, models):
    from tokenizers import Tokenizer

    features = speech.spectrogram(speak(0, 1, 0), onnx_models.PIPER_RATE)
    (heard,) = run("whisper-encoder", {"input_features": features})
    tokenizer = Tokenizer.from_file(str(models / "whisper-decoder-onnx" / "tokenizer.json"))
    text = " The boat is waiting on the river."
    said = [*onnx_models.WHISPER_PROMPT, *tokenizer.encode(text, add_special_tokens=False).ids]

    logits = run("whisper-decoder", onnx_models.whisper_step(said, heard, None))[0]

    best = logits[0, len(onnx_models.WHISPER_PROMPT) - 1 :].argmax(-1).tolist()
    assert tokenizer.decode(best, skip_special_tokens=False) == f"{text}<|endoftext|>"


def test_piper_varies_with_noise(speak):
    plain, first, second = speak(0, 1, 0), speak(0.667, 1, 0), speak(0.667, 1, 0.333)
    # The first scale changes only the sound, and the last changes its timing.
    assert len(first) == len(plain)
    assert not np.allclose(first[:9000], second[:9000], atol=0.01)
    for noisy in (first, second):
        assert not np.allclose(noisy[:9000], plain[:9000], atol=0.01)
        assert 0.5 < len(noisy) / len(plain) < 2
        assert 0.3 < noisy.std() / plain.std() < 3


def test_external_data_over_2_gb(scull, options, tmp_path):
    rows, width = 2**21 + 1, 256
    last = np.arange(width, dtype=np.float32)
    with (tmp_path / "data").open("wb") as file:
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (int64[?] i) => (float[?, ?] y) <float[{rows}, {width}] table = ["location": "data"]> {{
            y = Gather(table, i)
        }}""")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    inputs = save_inputs({"i": np.array([rows - 1, 0])}, tmp_path)

    (found,) = scull.run(tmp_path / "model.onnx", [*inputs, *options], tmp_path / "outputs")

    np.testing.assert_array_equal(found, [last, 0 * last])
