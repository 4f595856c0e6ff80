"""The other runtimes behind one signature. Each is imported only when it is asked for."""

import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Inputs = dict[str, NDArray[Any]]
Runner = Callable[[Inputs], list[NDArray[Any]]]

# Ends the name of an input that holds another's sequence offsets.
OFFSETS = ".lod"

# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def onnxruntime_runner(model: Path | bytes, threads: int, optimise: bool) -> Runner:
    import onnxruntime

    levels = onnxruntime.GraphOptimizationLevel
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimise else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    if optimise:
        # Scull flushes them too, and on Intel processors they are very slow.
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda inputs: list(session.run(None, inputs))


def openvino_runner(model: Path, threads: int, example: Inputs, precision: str = "f32") -> Runner:
    """Runs only the shapes of `example`: OpenVINO is fastest with static shapes."""
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in example.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # Its default is bf16 on processors that have it.
        "INFERENCE_PRECISION_HINT": precision,
        # Otherwise it uses no more threads than there are physical cores.
        "ENABLE_HYPER_THREADING": True,
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda inputs: list(
        request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()
    )


def paddle_runner(model: Path, threads: int, optimise: bool) -> Runner:
    """Without `optimise`, runs Paddle's plain kernels: oneDNN changes some results."""
    from paddle import inference

    if model.name == "__model__":
        config = inference.Config(str(model.parent))
    elif (parameters := model.with_suffix(".pdiparams")).exists():
        config = inference.Config(str(model), str(parameters))
    else:
        config = inference.Config()
        config.set_prog_file(str(model))
    config.disable_gpu()
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(threads)
    config.switch_ir_optim(optimise)
    if optimise:
        config.enable_mkldnn()
    else:
        config.disable_mkldnn()
    predictor = inference.create_predictor(config)
    output_names = predictor.get_output_names()

    def run(inputs: Inputs) -> list[NDArray[Any]]:
        for name, array in inputs.items():
            if not name.endswith(OFFSETS):
                predictor.get_input_handle(name).copy_from_cpu(array)
        offsets = [name for name in inputs if name.endswith(OFFSETS)]
        for name in offsets:
            predictor.get_input_handle(name.removesuffix(OFFSETS)).set_lod([inputs[name].tolist()])
        predictor.run()
        handles = [predictor.get_output_handle(name) for name in output_names]
        outputs = [handle.copy_to_cpu() for handle in handles]
        if offsets:
            outputs += [np.array(level, np.int64) for handle in handles for level in handle.lod()]
        return outputs

    return run


def translate_to_pir(legacy: Path, pir: Path) -> None:
    """Writes Paddle 3's translation of a legacy graph. The two take the same parameters."""
    import paddle

    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard():
        program = paddle.static.deserialize_program(legacy.read_bytes())
    paddle.base.core.serialize_pir_program(paddle.pir.translate_to_pir(program.desc), str(pir))


def save_optimised(model: Path, folder: Path) -> None:
    """Has Paddle write what its own passes make of a model, as `_optimized`."""
    from paddle import inference

    folder.mkdir(parents=True, exist_ok=True)
    config = inference.Config(str(model), str(model.with_suffix(".pdiparams")))
    config.disable_mkldnn()
    config.disable_glog_info()
    config.enable_save_optim_model(True)
    config.set_optim_cache_dir(str(folder))
    inference.create_predictor(config)


def plain_peer(graph_file: Path) -> tuple[str, Runner]:
    """The format's own runtime with its optimisations off, and its name."""
    if graph_file.suffix == ".onnx":
        runner = onnxruntime_runner(graph_file, threads=1, optimise=False)
        return f"ONNX Runtime {version('onnxruntime')}", runner
    runner = paddle_runner(graph_file, threads=1, optimise=False)
    return f"Paddle Inference {version('paddlepaddle')}", runner
