"""Files that stand for several graphs: open ranks, optional inputs, and outputs that are chosen."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import scull

RANDOM = np.random.default_rng(0)


def x(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def parsed(text, ir_version=10):
    header = f'<ir_version: {ir_version}, opset_import: ["" : 18]>'
    return onnx.parser.parse_model(f"{header} g {text}")


@pytest.fixture(params=["cpu", "reference", "gpu"])
def load(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return lambda text, **more: scull.Model(parsed(text).SerializeToString(), request.param, **more)


def check(model, inputs, expected):
    np.testing.assert_allclose(model.run(inputs)["y"], expected, 1e-5, 1e-6, strict=True)


def test_a_squeeze_drops_whichever_axes_are_one(load):
    model = load("(float[N,1,T] x) => (float[] y) { s = Squeeze(x) y = Neg(s) }")
    for shape in [(2, 1, 3), (1, 1, 3), (1, 1, 1), (2, 1, 1), (1, 1, 3), (0, 1, 2), (4, 1, 5)]:
        data, target = x(*shape), np.empty(shape, np.float32).squeeze()
        check(model, {"x": data}, -data.squeeze())
        assert model.context().run({"x": data}, out={"y": target})["y"] is target
        np.testing.assert_array_equal(target, -data.squeeze())


def test_a_squeeze_of_what_data_selects(load):
    model = load("(float[N] x) => (float[] y) { n = NonZero(x) s = Squeeze(n) y = Gather(x, s) }")
    for values in [1, 0, 2], [0, 3, 0], [0, 0], [5, 6], [7]:
        data = np.array(values, np.float32)
        check(model, {"x": data}, data[data != 0].squeeze())


def test_a_graph_that_only_the_unlikely_side_fits_loads(load):
    model = load("""(float[N,2,H,W] x) => (float[2,N] y)
        { s = Squeeze(x) y = Transpose<perm = [1, 0]>(s) }""")
    data = x(3, 2, 1, 1)
    check(model, {"x": data}, data[:, :, 0, 0].T)
    with pytest.raises(scull.Error, match=r"does not fit these inputs.*Transpose 'y'") as caught:
        model.run({"x": x(3, 2, 2, 2)})
    assert caught.value.kind == "input"


def test_branches_of_different_ranks(load):
    model = load("""(float[N,4] x, bool c) => (float[] y) <int64[1] zero = {0}> {
        z = If(c) <then_branch = t () => (a) { a = Unsqueeze(x, zero) },
            else_branch = e () => (b) { b = Identity(x) }> y = Softmax<axis = 0>(z) }""")

    def run(index):
        data, condition = x(2 + index, 4), index % 3 == 0
        powers = np.exp(data[None] if condition else data)
        check(model, {"x": data, "c": condition}, powers / powers.sum(0))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(12)))


def test_a_rank_that_changes_inside_a_loop_is_an_error(load):
    model = load("""(float[N] x) => (float[] y) <int64 two = {2}, int64[1] one = {1}> {
        y = Loop(two, "") <body = b (int64 i, bool c) => (bool d, float s) { d = Identity(c)
            n = Add(i, one) p = Expand(x, n) q = Squeeze(p) s = ReduceSum<keepdims = 0>(q) }> }""")
    with pytest.raises(scull.Error, match="Squeeze 'q': its result's rank changes from one trip"):
        model.run({"x": [1]})


def test_a_check_after_a_guess_waits_for_the_data(load):
    model = load("""(float[N,M] x, float[A,B] z, bool c) => (float[] y) <int64[1] zero = {0}> {
        r = If(c) <then_branch = t () => (a) { j = Concat<axis = 0>(x, z) a = Unsqueeze(j, zero) },
            else_branch = e () => (b) { b = Concat<axis = 1>(x, z) }> y = Neg(r) }""")
    data, beside, below = x(2, 3), x(2, 5), x(4, 3)
    for _ in range(2):
        check(model, {"x": data, "z": beside, "c": False}, -np.hstack([data, beside]))
        check(model, {"x": data, "z": below, "c": True}, -np.vstack([data, below])[None])
        with pytest.raises(scull.Error, match="Concat 'j'"):
            model.run({"x": data, "z": beside, "c": True})


def test_inputs_of_any_rank(load):
    model = load("(float[] a, float[] b) => (float[] y) { y = MatMul(a, b) }")
    assert [port.shape for port in model.inputs + model.outputs] == [None] * 3
    for left, right in [((2, 3), (3, 4)), ((3,), (3,)), ((5, 2, 3), (3,)), ((2, 3), (3, 1))]:
        a, b = x(*left), x(*right)
        check(model, {"a": a, "b": b}, a @ b)


GAIN = "(float[N,2] x, float[2] gain) => (float[N,2] y) <float[2] gain = {2, 3}> {y = Mul(x, gain)}"


def test_an_initializer_is_a_default(load):
    model, data, usual = load(GAIN), x(3, 2), np.array([2, 3], np.float32)
    assert [port.name for port in model.inputs] == ["x"]
    assert model.optional_inputs == [("gain", "float32", (2,))]
    check(model, {"x": data}, data * usual)
    check(model, {"x": data, "gain": [5, 7]}, data * np.array([5, 7], np.float32))
    check(model, {"x": data}, data * usual)
    assert scull.Model(parsed(GAIN, ir_version=3).SerializeToString()).optional_inputs == []


def test_optionals(load):
    model = load("""(float[N] x, optional(float[N]) shift, bool c) => (float[N] y) {
        o = If(c) <then_branch = t () => (a) { a = Optional(x) },
            else_branch = e () => (b) { b = Identity(shift) }>
        h = OptionalHasElement(o)
        y = If(h) <then_branch = t () => (u) { s = OptionalGetElement(o) u = Add(x, s) },
            else_branch = e () => (v) { v = Neg(x) }> }""")
    data, shift = x(3), x(3)
    check(model, {"x": data, "c": False}, -data)
    check(model, {"x": data, "c": True}, data + data)
    check(model, {"x": data, "c": False, "shift": shift}, data + shift)


@pytest.mark.parametrize("columns", [2, 200_000])
def test_other_graphs_do_not_need_the_files(columns, tmp_path):
    graph = parsed("(float[N,1] x) => (float[] y) { p = Mul(x, w) y = Squeeze(p) }")
    weights, folder = x(columns), tmp_path / "model"
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    folder.mkdir()
    onnx.save(graph, folder / "m.onnx", save_as_external_data=True, size_threshold=0)
    model = scull.Model(folder / "m.onnx")
    for path in folder.iterdir():
        path.write_bytes(b"")
    shutil.rmtree(folder)
    check(model, {"x": [[2]]}, 2 * weights)


def test_chosen_outputs_skip_the_rest(load):
    text = """(float[N] x, int64[1] n) => (float[N] y, float[M] z, float[N] w)
        { inner = Abs(x) y = Neg(inner) z = Reshape(x, n) w = Exp(x) }"""
    inputs = {"x": x(3), "n": [5]}
    with pytest.raises(scull.Error, match="Reshape 'z'"):
        load(text).run(inputs)
    model = pickle.loads(pickle.dumps(load(text, outputs=["inner", "y"])))
    outputs = model.run(inputs)
    assert list(outputs) == [port.name for port in model.outputs] == ["inner", "y"]
    np.testing.assert_array_equal(outputs["inner"], abs(inputs["x"]))
    with pytest.raises(scull.Error, match="no output 'v': it has 'y', 'z', 'w'"):
        load(text, outputs="v")


def test_warnings_are_pythons(capfd):
    text = "(double[1,1,2,2] x) => (double[] y) <double[1,1,1,1] w = {2}> { y = Conv(x, w) }"
    with pytest.warns(RuntimeWarning, match="Conv 'y' runs in the slow reference interpreter"):
        scull.Model(parsed(text).SerializeToString())
    assert capfd.readouterr().err == ""
