"""A load does not hold a model's weights twice, whichever pass replaces them."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest

LAYERS = 16
PROJECTIONS = """
    q# = MatMul(x#, Q#) k# = MatMul(x#, K#) v# = MatMul(x#, V#)
    a# = Reshape(q#, heads) b# = Reshape(k#, heads) c# = Reshape(v#, heads)
    d# = Transpose<perm = [0, 2, 1, 3]>(a#) e# = Transpose<perm = [0, 2, 3, 1]>(b#)
    f# = Transpose<perm = [0, 2, 1, 3]>(c#)
    scores# = MatMul(d#, e#) weights# = Softmax(scores#) g# = MatMul(weights#, f#)
    h# = Transpose<perm = [0, 2, 1, 3]>(g#) next = Reshape(h#, rows)
"""
BYTES = """
    a# = QuantizeLinear(x#, scale) b# = DequantizeLinear(a#, scale)
    c# = DequantizeLinear(B#, scale) next = MatMul(b#, c#)
"""
# Only once sizes that meet are taken as equal does the reshape cancel, and the scale fold.
SCALED = """
    a# = Add(x#, x0) b# = Mul(a#, scale) c# = Shape<start = 1>(other)
    d# = Concat<axis = 0>(rest, c#) e# = Reshape(b#, d#) next = MatMul(e#, Q#)
"""


def save(path, layer, width):
    nodes = "".join(layer.replace("#", str(i)).replace("next", f"x{i + 1}") for i in range(LAYERS))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[1, n, {width}] x0, float[1, m, {width}] other) => (float[1, n, {width}] x{LAYERS})
        <float scale = {{0.5}}, int64[4] heads = {{0, 0, 4, {width // 4}}},
         int64[1] rest = {{-1}}, int64[3] rows = {{0, 0, {width}}}> {{ {nodes} }}""")
    random = np.random.default_rng(0)
    for name in sorted({name for node in model.graph.node for name in node.input if name < "a"}):
        values = random.standard_normal((width, width), np.float32)
        values = (values * 20).astype(np.int8) if name[0] == "B" else values / width
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)
    return path.stat().st_size / 2**20


@pytest.mark.parametrize(
    ("layer", "width"),
    [(PROJECTIONS, 512), (BYTES, 2048), (SCALED, 1024)],
    ids=["projections", "bytes", "scaled"],
)
def test_the_peak_is_near_the_size_of_the_weights(scull, tmp_path, layer, width):
    def measure(width):
        size = save(tmp_path / "model.onnx", layer, width)
        shapes = [f"--shape={name}=1x2x{width}" for name in ("x0", "other")]
        options = [*shapes, "--threads=1", "--runs=1", "--json"]
        return size, json.loads(scull.call("bench", tmp_path / "model.onnx", *options))["peak_mb"]

    (size, peak), (_, base) = measure(width), measure(32)
    assert peak - base < 1.4 * size
