"""An ONNX model in f64, which the error of f32 is measured against."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

# A faster method may have so many times the error of plain f32.
MOST_ERROR_RATIO = 4


def in_f64(model: onnx.ModelProto) -> bytes:
    graph = model.graph
    # A resize's scales are f32 whatever its image is.
    kept = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
    nodes = [node for node in graph.node if not kept.intersection(node.output)]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    tensors = [tensor for tensor in graph.initializer if tensor.name not in kept]
    for tensor in [*tensors, *(attribute.t for attribute in attributes if attribute.HasField("t"))]:
        if tensor.data_type == TensorProto.FLOAT:
            wide = numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    for port in [*graph.input, *graph.output]:
        if port.type.tensor_type.elem_type == TensorProto.FLOAT:
            port.type.tensor_type.elem_type = TensorProto.DOUBLE
    del graph.value_info[:]
    return bytes(model.SerializeToString())
