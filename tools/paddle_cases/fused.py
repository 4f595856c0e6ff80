"""What Paddle's optimiser fuses. Those for a GPU are set against what they replace."""

import paddle
from paddle import _C_ops as raw
from paddle.nn import functional

from tools.paddle_cases.draw import RAW, Draw, Fused, Value, case
from tools.paddle_cases.sequences import sequences

NO_QUANTISATION = (-1.0, 0, 0.0, 0.0)


def unchecked(
    kind: str, inputs: dict[str, Value], outputs: str, like: Value, **attributes: Value
) -> Value:
    """Appends a legacy operator without the inference that needs its kernel."""
    block = paddle.static.default_main_program().current_block()
    node, results = block.desc.append_op(), []
    node.set_type(kind)
    for slot, values in inputs.items():
        listed = [] if values is None else values if isinstance(values, list) else [values]
        node.set_input(slot, [value.name for value in listed])
    for slot in outputs.split():
        results.append(block.create_var(dtype=like.dtype, shape=like.shape))
        node.set_output(slot, [results[-1].name])
    for name, value in attributes.items():
        node._set_attr(name, value)
    node.check_attrs()
    block._sync_with_cpp()
    return Fused(results[0], like)


def norm(x: Value, scale: Value, shift: Value) -> Value:
    return functional.layer_norm(x, x.shape[-1:], scale, shift)


def attend(query: Value, key: Value, value: Value, scale: float, mask: Value) -> Value:
    query, key, value = (part.transpose([0, 2, 1, 3]) for part in (query, key, value))
    weights = functional.softmax(paddle.matmul(query, key, transpose_y=True) * scale + mask)
    return paddle.matmul(weights, value).transpose([0, 2, 1, 3])


@case(RAW, draws=4)
def fused_convolution(g: Draw) -> Value:
    x, weights, bias = g.floats([2, 4, 6, 5], fixed=True), g.weight([6, 2, 3, 3]), g.weight([6])
    residual, name = g.turn((None, "identity"), (g.floats([2, 6, 3, 5], fixed=True), "relu"))
    plain = functional.conv2d(x, weights, bias, [2, 1], 1, groups=2)
    plain = plain if residual is None else functional.relu(plain + residual)
    inputs = {"Input": x, "Filter": weights, "Bias": bias, "ResidualData": residual}
    window = {"strides": [2, 1], "paddings": [1, 1], "groups": 2, "activation": name}
    parts, order = [x, x * 2], [0, 2, 3, 1]
    joined = paddle.concat([part.transpose(order).flatten(1) for part in parts], 1)
    axes = {"trans_axis": order, "flatten_axis": 1, "concat_axis": 1}
    return [
        unchecked("fused_conv2d_add_act", inputs, "Output", plain, **window),
        unchecked("fusion_transpose_flatten_concat", {"X": parts}, "Out", joined, **axes),
    ]


@case("legacy", draws=2, fused_conv2d_add_act="conv2d_fusion")
def older_fused_convolution(g: Draw) -> Value:
    x = g.floats([2, 3, 4, 5])
    moved = x.transpose([0, 2, 3, 1])
    layouts = {"src_layout": 2, "dst_layout": 1}
    return [fused_convolution(g), unchecked("transfer_layout", {"X": x}, "Out", moved, **layouts)]


@case(RAW, draws=2)
def fused_encoder(g: Draw) -> Value:
    x, y, mask = (
        g.floats([2, 5, 8], fixed=[2]),
        g.floats([2, 5, 8], fixed=[2]),
        g.floats([2, 1, 1, 5], fixed=[1, 2]),
    )
    scale, shift, bias, weights = g.weight([8]), g.weight([8]), g.weight([8]), g.weight([8, 8])
    packed, biases = g.weight([8, 3, 8]), g.weight([3, 8])
    ids, tables = (
        [g.integers([2, 5], 0, 6, "int64") for _ in "ab"],
        [g.weight([7, 8]) for _ in "ab"],
    )
    rows = [functional.embedding(*pair) for pair in zip(ids, tables, strict=True)]
    heads = [(x @ packed[:, part] + biases[part]).reshape([0, 0, 2, 4]) for part in range(3)]
    affine = {"Scale": scale, "Bias": shift}
    return [
        unchecked(
            "skip_layernorm",
            {"X": x, "Y": y, **affine},
            "Out",
            norm(x + y, scale, shift),
            epsilon=1e-5,
            begin_norm_axis=2,
        ),
        unchecked(
            "fused_fc_elementwise_layernorm",
            {"X": x, "W": weights, "Y": y, "Bias0": bias, "Scale": scale, "Bias1": shift},
            "Out",
            norm(functional.relu(x @ weights + bias) + y, scale, shift),
            x_num_col_dims=2,
            activation_type="relu",
            begin_norm_axis=2,
        ),
        unchecked(
            "fused_embedding_eltwise_layernorm",
            {"Ids": ids, "Embs": tables, **affine},
            "Out",
            norm(rows[0] + rows[1], scale, shift),
        ),
        unchecked(
            "multihead_matmul",
            {"Input": x, "W": packed, "Bias": biases, "BiasQK": mask},
            "Out",
            attend(heads[0], heads[1], heads[2], 0.3, mask).flatten(2),
            alpha=0.3,
            head_number=2,
        ),
    ]


@case("pir", draws=2)
def fused_layers(g: Draw) -> Value:
    x, y = g.floats([2, 5, 8], fixed=[2]), g.floats([2, 5, 8], fixed=[2])
    scale, shift, bias, weights = g.weight([8]), g.weight([8]), g.weight([8]), g.weight([8, 8])
    layer = raw.fused_bias_residual_layernorm(
        x, bias, y, scale, shift, 1e-5, 0.5, 2, *NO_QUANTISATION
    )
    root = raw.fused_rms_norm_quant(x, None, y, scale, None, 1e-5, 2, *NO_QUANTISATION)
    linear, total = x @ weights + bias, x + bias + y * 0.5
    return [
        [Fused(layer[0], norm(total, scale, shift)), Fused(layer[1], total)],
        Fused(root[0], (x + y) * ((x + y).square().mean(-1, True) + 1e-5).rsqrt() * scale),
        Fused(raw.fused_gemm_epilogue(x, weights.T, bias, False, True, "none")[0], linear),
        [raw.swiglu(x, y), raw.swiglu(x, None)],
    ]


@case("pir", draws=2, fused_rms_norm_quant="rms_norm")
def older_fused_layers(g: Draw) -> Value:
    return fused_layers(g)


@case("pir", draws=2, fc="gemm_epilogue")
def fused_product(g: Draw) -> Value:
    return raw.fc(g.floats([2, 5, 8], fixed=[2]), g.weight([8, 3]), g.weight([3]), 2, "relu", False)


@case("pir", draws=1)
def fused_group_norm(g: Draw) -> Value:
    x, y, scale, shift = (
        g.floats([2, 8, 3, 3]),
        g.floats([2, 8, 3, 3]),
        g.weight([8]),
        g.weight([8]),
    )

    def layer() -> Value:
        return paddle.assign(functional.silu(functional.group_norm(x + y, 2, 1e-5, scale, shift)))

    fused, passes = layer(), paddle.pir.PassManager(2)
    passes.add_pass("add_norm_fuse_pass", {"enable_gpu_mixed": True})
    passes.run(paddle.static.default_main_program())
    return Fused(fused, layer())


@case(RAW, draws=4)
def fused_decoder(g: Draw) -> Value:
    query, key, value = (g.floats([2, length, 2, 8], fixed=[2, 3]) for length in (3, 5, 5))
    attended = attend(query, key, value, 8**-0.5, paddle.triu(paddle.full([3, 5], -1e9), 3))
    sines, cosines, places = (
        g.weight([1, 9, 1, 8]),
        g.weight([1, 9, 1, 8]),
        g.integers([2, 5], 0, 8, "int64"),
    )
    sine, cosine = (
        functional.embedding(places, own[0, :, 0]).unsqueeze(2) for own in (sines, cosines)
    )
    neighbours = paddle.stack([-key[..., 1::2], key[..., ::2]], -1).flatten(3)
    style, across = g.turn(
        (True, neighbours), (False, paddle.concat([-key[..., 4:], key[..., :4]], -1))
    )
    return [
        unchecked(
            "flash_attn",
            {"q": query, "k": key, "v": value},
            "out softmax softmax_lse seed_offset",
            attended,
            causal=True,
        ),
        unchecked(
            "fused_rotary_position_embedding",
            {"q": key, "sin": sines, "cos": cosines, "position_ids": places},
            "out_q",
            key * cosine + across * sine,
            use_neox_rotary_style=style,
            rotary_emb_base=1e4,
        ),
    ]


@case("legacy", draws=4)
def fused_for_a_cpu(g: Draw) -> Value:
    x, rows, reverse = (
        g.floats([3, 4], fixed=[1]),
        sequences(g, g.numbers(3, 1, 5), 4),
        g.turn(False, True),
    )
    layers = {
        "X": x,
        "W": [g.weight([4, 5]), g.weight([5, 2])],
        "Bias": [g.weight([5]), g.weight([2])],
    }
    gru, lstm = (
        {
            "X": rows,
            "WeightX": g.weight([4, 3 * gates]),
            "WeightH": g.weight([3, 3 * gates]),
            "Bias": g.weight([1, 3 * gates]),
        }
        for gates in (3, 4)
    )
    batched = "-XX -ReorderedH0 -BatchedInput"
    cells = "-BatchedHidden -BatchedCell -ReorderedC0 -CheckedCell"
    windows = {"X": rows, "Filter": g.weight([12, 2]), "Bias": g.weight([1, 2])}
    return [
        g.op("fusion_repeated_fc_relu", layers, "Out -ReluOut"),
        g.op(
            "fusion_squared_mat_sub",
            {"X": x, "Y": g.weight([4, 3])},
            "Out -SquaredX -SquaredY -SquaredXY",
            scalar=0.5,
        ),
        g.op("fusion_gru", gru, f"Hidden {batched} -BatchedOut", is_reverse=reverse),
        g.op(
            "fusion_lstm",
            lstm,
            f"Hidden Cell {batched} {cells}",
            is_reverse=reverse,
            use_peepholes=False,
        ),
        g.op(
            "fusion_seqconv_eltadd_relu", windows, "Out -ColMat", contextLength=3, contextStart=-1
        ),
    ]
