"""ONNX files as converters, quantisers and early exporters write them, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tools.harness.command import save_inputs
from tools.harness.peers import onnxruntime_runner

RANDOM = np.random.default_rng(0)


def x(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def octets(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def nibbles(*shape, signed=False):
    packed = octets((np.prod(shape) + 1) // 2)
    packed[-1] &= 15
    kind = onnx.TensorProto.INT4 if signed else onnx.TensorProto.UINT4
    return onnx.TensorProto(dims=shape, data_type=kind, raw_data=packed.tobytes())


def float8(values, kind=onnx.TensorProto.FLOAT8E4M3FN):
    values = np.asarray(values, np.float32)
    return helper.make_tensor("", kind, values.shape, values.ravel().tolist())


def build(nodes, inputs, weights=None, outputs="y", opset=21):
    """Every size of a float input is open."""
    graph = onnx.parser.parse_graph(f"g () => () {{ {nodes} }}")
    for name, array in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        sizes = [None] * array.ndim if array.dtype.kind == "f" else array.shape
        graph.input.append(helper.make_tensor_value_info(name, kind, sizes))
    for name, value in (weights or {}).items():
        is_stored = isinstance(value, onnx.TensorProto)
        graph.initializer.append(value if is_stored else numpy_helper.from_array(np.array(value)))
        graph.initializer[-1].name = name
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def case(name, nodes, inputs, *more, meaning=None, **settings):
    """ONNX Runtime lacks most early operators, and runs their `meaning` in opset 21."""
    model = build(nodes, inputs, *more, **settings)
    peers = build(meaning, inputs, *more) if meaning else model
    return pytest.param(model, peers, inputs, id=name)


def block_product(bits, depth, block, zeros="", more=""):
    blocks = -(-depth // block)
    weights = {"w": octets(5, blocks, block * bits // 8), "s": x(5 * blocks) / 2**bits}
    weights["packed"] = octets(5 * -(-blocks * bits // 8))
    weights["real"] = x(5 * blocks)
    weights["g"] = RANDOM.integers(0, blocks, depth, np.int32)
    weights["bias"] = x(5)
    operands = f'x, w, s, "{zeros}"{more}'
    attributes = f"K = {depth}, N = 5, bits = {bits}, block_size = {block}"
    node = f"y = com.microsoft.MatMulNBits<{attributes}>({operands})"
    return case(f"{bits}-bit {zeros}{more}", node, {"x": x(2, 3, depth)}, weights)


def block_rows(name, table, zeros=None, bits=4):
    weights = {"w": table, "s": x(6, 3)} | ({} if zeros is None else {"z": zeros})
    operands = "w, i, s" + ", z" * (zeros is not None)
    node = f"y = com.microsoft.GatherBlockQuantized<block_size = 16, bits = {bits}>({operands})"
    return case(name, node, {"i": np.array([[5, 0], [2, 2]])}, weights)


WHOLE = {"zero": 0, "one": 1, "two": 2, "three": 3, "last": -1, "yes": True}
IMAGE = {"x": x(2, 3, 5, 6)}
LISTS = {"x": x(2, 7), "i": np.array(1)}

CASES = [
    case(
        "a cell whose loop carries its weights",
        """n = Shape<end = 1>(x) trips = Squeeze(n) h = Gather(x, zero)
        w2, final, r2, y = Loop(trips, yes, w, h, r) <body = b
            (int64 i, bool go, wi, hi, ri) => (on, wi, ho, ro, each) {
            on = Identity(go) ro = Identity(ri) step = Gather(x, i)
            p = MatMul(step, wi) q = MatMul(hi, ri) s = Add(p, q) ho = Tanh(s) each = Neg(ho) }>
        z = MatMul(final, r2)""",
        {"x": x(5, 2, 8)},
        WHOLE | {"w": x(8, 8), "r": x(8, 8) / 4},
        outputs="y z",
    ),
    *(
        case(
            f"8-bit floats of type {kind}",
            f"""q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
            b = DequantizeLinear<axis = 1>(w, t) p = MatMul(a, b)
            c = Cast<to = {kind}>(x) d = Cast<to = 1>(c) y = Concat<axis = 1>(p, d)""",
            {"x": x(9, 40) * np.float32(4.0) ** np.arange(-4, 5, dtype="f").reshape(9, 1)},
            {"s": np.float32(0.1), "z": float8(0, kind), "w": float8(x(40, 16), kind), "t": x(16)},
        )
        for kind in (onnx.TensorProto.FLOAT8E4M3FN, onnx.TensorProto.FLOAT8E5M2)
    ),
    case(
        "nodes out of order",
        """y = If(c) <then_branch = t () => (float[?] u) { v = Add(b, a) u = Neg(v) },
            else_branch = e () => (float[?] w) { w = Abs(a) }>
        b = Mul(a, a) a = Relu(x)""",
        {"x": x(4), "c": np.array(True)},
    ),
    case(
        "a counter that becomes a vector",
        """y, s = Loop(n, yes, zero, x) <body = b (int64 i, bool c, k, float[?] v) => (d, l, u) {
            l = Add(k, step) d = Identity(c) u = Add(v, v) }>""",
        {"x": x(3), "n": np.array(4)},
        WHOLE | {"step": [2]},
        outputs="y s",
    ),
    case(
        "a state whose fixed size changes",
        """y = Loop(three, yes, start) <body = b (int64 i, bool c, s) => (d, t) {
            m = ReduceSum(s) t = Add(m, row) d = Identity(c) }>""",
        {},
        WHOLE | {"start": x(2), "row": x(5)},
    ),
    case(
        "a sum that starts as a scalar",
        """y = Loop(three, yes, start) <body = b (int64 i, bool c, s) => (d, t) {
            t = Add(s, x) d = Identity(c) }>""",
        {"x": x(2, 3)},
        WHOLE | {"start": np.float32(0.5)},
    ),
    *(
        case(
            f"branches of one element, {first} first",
            f"""r = If(c) <then_branch = t () => (u) {{ u = ReduceSum<keepdims = {first}>(x) }},
                else_branch = e () => (v) {{ v = ReduceMax<keepdims = {1 - first}>(x) }}>
            y = Mul(r, x)""",
            {"x": x(4), "c": np.array(True)},
        )
        for first in (0, 1)
    ),
    *(
        case(f"sizes as data {sizes}", 'y = Resize<mode = "linear">(x, "", "", s)', IMAGE | sizes)
        for sizes in ({"s": np.array([2, 5, 8, 6])}, {"s": np.array([2, 3, 8, 4])})
    ),
    block_product(4, 64, 32),
    block_product(4, 40, 16, "packed", ', "", bias'),
    block_product(4, 48, 16, "real"),
    # Beside group indices, ONNX Runtime's CPU kernel takes every packed zero point for 8.
    block_product(4, 64, 16, "real", ", g"),
    block_product(8, 48, 16),
    block_product(8, 70, 32, "packed"),
    block_product(2, 80, 16, "packed"),
    block_rows("int4 rows", nibbles(6, 40, signed=True), nibbles(6, 3, signed=True)),
    block_rows("uint4 rows", nibbles(6, 48)),
    block_rows("packed rows", octets(6, 24)),
    block_rows("packed rows with zeros", octets(6, 24), octets(6, 2)),
    block_rows("rows of bytes", octets(6, 48), bits=8),
    *(
        case(
            f"dequantised, signed {signed}",
            "f = DequantizeLinear<axis = 0, block_size = 16>(w, s, z) y = MatMul(x, f)",
            {"x": x(2, 33)},
            {"w": nibbles(33, 5, signed=signed), "s": x(3, 5), "z": nibbles(3, 5, signed=signed)},
        )
        for signed in (False, True)
    ),
    case(
        "pieces",
        """s = SplitToSequence<axis = 1>(x, three) a = SequenceAt(s, i) b = SequenceAt(s, last)
        n = SequenceLength(s) y = ConcatFromSequence<axis = -1>(s)""",
        LISTS,
        WHOLE,
        outputs="a b n y",
    ),
    case(
        "unbound and stacked",
        """s = SplitToSequence<axis = -1, keepdims = 0>(x) a = SequenceAt(s, two)
        t = SequenceErase(s, i) u = SequenceInsert(t, a, three)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(u)""",
        LISTS,
        WHOLE,
        outputs="a y",
    ),
    case(
        "items",
        """m = Neg(x) s = SplitToSequence<axis = 1>(x, lengths) t = SequenceInsert(s, m, one)
        u = SequenceErase(t) v = SequenceInsert(u, x) a = SequenceAt(v, i)
        y = ConcatFromSequence<axis = 1>(v) w = SequenceConstruct(x, m)
        b = ConcatFromSequence<axis = -1, new_axis = 1>(w)""",
        LISTS,
        WHOLE | {"lengths": [3, 4]},
        outputs="a b y",
    ),
    case(
        "a loop that appends",
        """e = SequenceEmpty() s, z = Loop(three, yes, e, x) <body = b
            (int64 i, bool c, seq(float) l, float[?,?] v) => (bool d, seq(float) m, float[?,?] u) {
            u = Add(v, v) m = SequenceInsert(l, u) d = Identity(c) }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(s) a = SequenceAt(s, last)""",
        {"x": x(2, 3)},
        WHOLE,
        outputs="y a",
    ),
    case(
        "mapped",
        """s = SplitToSequence<axis = 1>(x, three) t, n = SequenceMap(s, x) <body = b
            (float[?,?] p, float[?,?] w) => (float[?,?] u, int64[2] k) {
            m = ReduceMax(w) v = Mul(p, m) u = Add(v, half) k = Shape(p) }>
        y = ConcatFromSequence<axis = 1>(t) z = ConcatFromSequence<axis = 0>(n)""",
        {"x": x(2, 7)},
        WHOLE | {"half": np.float32(0.5)},
        outputs="y z",
    ),
    case("optional", "o = Optional(x) e = OptionalGetElement(o) y = Neg(e)", {"x": x(3)}),
    case(
        "experimental operators",
        """a = ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0]>(x)
        b = Affine<alpha = 2.0, beta = -1.0>(x) c = ScaledTanh<alpha = 2.0, beta = 0.3>(x)
        d = ParametricSoftplus<alpha = 2.0, beta = 0.3>(x) e = Scale<scale = 3.0>(x)
        f = Crop<border = [1, 2, 3, 1]>(x) g = Crop<border = [1, 2, 0, 0], scale = [2, 4]>(x)
        h = MeanVarianceNormalization(x)
        i = MeanVarianceNormalization<across_channels = 1, normalize_variance = 0>(x)
        j = DynamicSlice(x, from, to)""",
        IMAGE,
        {"from": [1, 1], "to": [2, 3]},
        outputs="a b c d e f g h i j",
        opset=8,
    ),
    case(
        "opset 4",
        """a = Add<broadcast = 1, axis = 1>(x, v) b = PRelu(a, v) c = Dropout<is_test = 1>(b)
        d = Reshape<shape = [0, -1], consumed_inputs = [0]>(c)
        y = Gemm<broadcast = 1>(d, w, v)""",
        IMAGE,
        {"v": x(3), "w": x(90, 3) / 9, "axes": [1, 2], "flat": [0, -1]},
        opset=4,
        meaning="""u = Unsqueeze(v, axes) a = Add(x, u) b = PRelu(a, u) d = Reshape(b, flat)
        y = Gemm(d, w, v)""",
    ),
]


@pytest.fixture
def run(target, options, scull, tmp_path):
    if target[1] != "f32":
        pytest.skip("the expected outputs are those of f32")

    def run(model, inputs):
        path = tmp_path / "model.onnx"
        path.write_bytes(model.SerializeToString())
        return scull.run(path, [*save_inputs(inputs, tmp_path), *options], tmp_path / "outputs")

    return run


def peer(model, inputs):
    return onnxruntime_runner(model.SerializeToString(), threads=1, optimise=False)(inputs)


@pytest.mark.parametrize(("model", "peers", "inputs"), CASES)
def test_outputs_match(model, peers, inputs, run):
    # Sums of up to a hundred f32 terms near 1, in another order.
    for actual, wanted in zip(run(model, inputs), peer(peers, inputs), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("per_gate", [False, True])
def test_a_quantised_lstm_is_the_float_one_on_its_weights(per_gate, run):
    # On the 256 levels that the input is rounded to.
    grid = (octets(6, 2, 5).astype(np.float32) - 128) / 64
    grid.flat[:2] = -2, 127 / 64
    inputs, shape = {"x": grid}, (2, 12) if per_gate else (2,)
    weights = {"b": x(2, 24)}
    for name, depth in ("w", 5), ("r", 3):
        # Of seven bits, since the peer's sums saturate on AVX2.
        levels, zero = octets(2, depth, 12).view(np.int8) // 2, np.zeros(shape, np.int8)
        scale = RANDOM.uniform(0.002, 0.006, shape).astype(np.float32)
        floats = (levels * scale.reshape(2, 1, -1)).transpose(0, 2, 1)
        weights |= {name: levels, f"{name}s": scale, f"{name}z": zero, f"{name}f": floats}
    attributes = '<hidden_size = 3, direction = "bidirectional">'
    operands = '(x, w, r, b, "", "", "", "", ws, wz, rs, rz)'
    model = build(f"y = com.microsoft.DynamicQuantizeLSTM{attributes}{operands}", inputs, weights)
    plain = build(f"y = LSTM{attributes}(x, wf, rf, b)", inputs, weights)

    (found,) = run(model, inputs)

    np.testing.assert_allclose(found, peer(plain, inputs)[0], rtol=1e-4, atol=1e-5, strict=True)
    # The peer also rounds the states to 8 bits.
    np.testing.assert_allclose(found, peer(model, inputs)[0], atol=2e-2)


def test_the_exported_phase_of_a_spectrum_is_atan2(run):
    nodes = """s = STFT(x, step, "", step) re = Gather<axis = 3>(s, zero)
        im = Gather<axis = 3>(s, one)
        q = Div(im, re) a = Atan(q) up = Greater(im, nothing) p = Add(a, pi) m = Sub(a, pi)
        t = Where(up, p, m) left = Less(re, nothing) y = Where(left, t, a)"""
    frames = np.array([[-1, -1, -1, -1], [0, 0, 0, 0], [1, 2, -3, 5]], np.float32)
    numbers = WHOLE | {"step": 4, "nothing": np.float32(0), "pi": np.float32(np.pi)}
    inputs = {"x": frames.reshape(1, 12, 1)}
    model = build(nodes, inputs, numbers)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 1
    (found,) = run(model, inputs)
    np.testing.assert_allclose(found[0], np.angle(np.fft.rfft(frames) + 0j), atol=1e-6)
