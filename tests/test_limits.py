"""Each limit gives a quick refusal that names its variable, under a cap on memory and time."""

import itertools
import os
import resource
import signal
import subprocess
import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

MEMORY_CAP = 1 << 30
SECONDS_CAP = 20


def value(name, shape=None, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def save(path, nodes, shape=(1,), **constants):
    tensors = [
        numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()
    ]
    graph = helper.make_graph(nodes, "test", [value("x", shape)], [value("y")], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)]), path)
    return path


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS_CAP, SECONDS_CAP))


@pytest.fixture
def outcome(scull):
    """Runs a model once, and gives the error's message, or None."""

    def call(model, *arguments, **variables):
        command = [
            scull.binary,
            "bench",
            model,
            "--threads=1",
            "--runs=1",
            "--warmup=0",
            *arguments,
        ]
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            env=os.environ | {name: str(limit) for name, limit in variables.items()},
            preexec_fn=cap,
            check=False,
        )
        assert done.returncode in (0, 1), done.stderr
        return done.stderr if done.returncode else None

    return call


def relu(path, shape=(1,)):
    return save(path, [helper.make_node("Relu", ["x"], ["y"])], shape)


def chain(path, length):
    names = ["x", *(f"t{index}" for index in range(length - 1)), "y"]
    return save(path, [helper.make_node("Sin", [a], [b]) for a, b in itertools.pairwise(names)])


def nested(path, depth):
    node = helper.make_node("Neg", ["x"], ["y0"])
    for level in range(depth):
        deeper = helper.make_graph([node], "then", [], [value(f"y{level}")])
        other = helper.make_graph([helper.make_node("Abs", ["x"], ["z"])], "else", [], [value("z")])
        result = "y" if level == depth - 1 else f"y{level + 1}"
        node = helper.make_node("If", ["c"], [result], then_branch=deeper, else_branch=other)
    return save(path, [helper.make_node("Cast", ["x"], ["c"], to=TensorProto.BOOL), node])


def loop(path, trips):
    steps = [helper.make_node("Identity", ["go"], ["again"]), helper.make_node("Sin", ["a"], ["b"])]
    inputs = [value("i", [], TensorProto.INT64), value("go", [], TensorProto.BOOL), value("a", [1])]
    body = helper.make_graph(
        steps, "body", inputs, [value("again", [], TensorProto.BOOL), value("b")]
    )
    nodes = [helper.make_node("Loop", ["trips", "yes", "x"], ["y"], body=body)]
    return save(path, nodes, trips=np.int64(trips), yes=True)


def outer_product(path):
    nodes = [
        helper.make_node("Transpose", ["x"], ["t"]),
        helper.make_node("MatMul", ["x", "t"], ["p"]),
    ]
    return save(path, [*nodes, helper.make_node("ReduceMax", ["p"], ["y"])], ["n", 1])


@pytest.mark.parametrize(
    ("variable", "make", "too_low", "enough"),
    [
        ("SCULL_MAX_FILE_BYTES", relu, 10, 1000),
        ("SCULL_MAX_TENSOR_BYTES", lambda path: relu(path, [250]), 999, 1000),
        ("SCULL_MAX_RANK", lambda path: relu(path, [1] * 19 + [2]), "", 20),
        ("SCULL_MAX_NESTING", lambda path: nested(path, 20), "", 20),
        ("SCULL_MAX_NODES", lambda path: chain(path, 100), 99, 300),
        ("SCULL_MAX_LOOP_TRIPS", lambda path: loop(path, 50), 49, 50),
    ],
)
def test_a_limit_refuses_by_name_until_it_is_raised(
    outcome, tmp_path, variable, make, too_low, enough
):
    model = make(tmp_path / "model.onnx")
    assert f"that {variable} sets" in outcome(model, **{variable: too_low})
    assert outcome(model, **{variable: enough}) is None
    assert f"{variable} must be a whole number" in outcome(model, **{variable: "lots"})


def test_a_huge_file_is_refused_unread(outcome, tmp_path):
    model, huge = relu(tmp_path / "model.onnx"), tmp_path / "huge"
    with huge.open("wb") as file:
        file.truncate(129 << 30)
    assert "SCULL_MAX_FILE_BYTES" in outcome(huge)
    assert "SCULL_MAX_FILE_BYTES" in outcome(model, "--input", huge)
    assert "not a .npy file" in outcome(model, "--input", "/dev/zero")


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_tensor_that_cannot_be_had_is_an_error(outcome, tmp_path, device):
    model = outer_product(tmp_path / "model.onnx")
    assert "SCULL_MAX_TENSOR_BYTES" in outcome(model, "--shape=1000000x1", f"--device={device}")
    assert "cannot allocate" in outcome(model, "--shape=30000x1", f"--device={device}")


def test_weights_that_cannot_be_had_are_an_error(outcome, tmp_path):
    """The file's pages fit under the cap, but not a packed copy beside them."""
    weights = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[1 << 14, 10_000])
    weights.data_location = TensorProto.EXTERNAL
    weights.external_data.add(key="location", value="weights")
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(40_000 << 14)
    path = save(tmp_path / "model.onnx", [helper.make_node("MatMul", "xw", "y")], [1, 1 << 14])
    model = onnx.load(path)
    model.graph.initializer.append(weights)
    path.write_bytes(model.SerializeToString())
    assert "cannot allocate" in outcome(path)


def test_the_fixed_limits_are_named(outcome, tmp_path):
    pool = helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[1], strides=[1 << 20])
    assert "between 1 and 2^20" in outcome(save(tmp_path / "pool.onnx", [pool], [1, 1, 4]))
    model = onnx.load(relu(tmp_path / "model.onnx"))
    model.graph.input.extend(value(f"x{index}", [1]) for index in range(10_000))
    onnx.save(model, tmp_path / "model.onnx")
    assert "limit of 10000 inputs" in outcome(tmp_path / "model.onnx")


def test_a_loop_does_not_copy_what_it_has_collected(outcome, tmp_path):
    """Copying on every trip would move 1.3 TB."""
    inputs = [value("i", [], TensorProto.INT64), value("go", [], TensorProto.BOOL)]
    body = helper.make_graph([], "body", inputs, [inputs[1], value("x")])
    nodes = [helper.make_node("Loop", ["trips", ""], ["y"], body=body)]
    assert outcome(save(tmp_path / "model.onnx", nodes, [256], trips=np.int64(50_000))) is None


def test_tensors_between_segments_share_their_memory(outcome, tmp_path):
    """Together they would exceed the cap."""
    nodes, names = [], ["x", *(f"t{index}" for index in range(140)), "y"]
    for a, b in itertools.pairwise(names):
        branch = helper.make_graph([helper.make_node("Neg", [a], ["z"])], "each", [], [value("z")])
        nodes.append(helper.make_node("If", ["c"], [b], then_branch=branch, else_branch=branch))
    largest = helper.make_node("ReduceMax", ["x"], ["m"], keepdims=0)
    nodes = [largest, helper.make_node("Cast", ["m"], ["c"], to=TensorProto.BOOL), *nodes]
    assert outcome(save(tmp_path / "model.onnx", nodes, [2 << 20])) is None


def test_an_endless_loop_ends(outcome, tmp_path):
    assert "SCULL_MAX_LOOP_TRIPS" in outcome(loop(tmp_path / "model.onnx", 1 << 62))


def test_an_interrupt_stops_a_long_run(scull, tmp_path):
    command = [scull.binary, "bench", loop(tmp_path / "model.onnx", 1 << 62)]
    with subprocess.Popen(
        command,
        env=os.environ | {"SCULL_MAX_LOOP_TRIPS": str(1 << 62)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            assert process.wait(SECONDS_CAP) == -signal.SIGINT
        finally:
            process.kill()
