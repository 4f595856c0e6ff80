"""Functions that few networks use, and operands that few give: scalars and masks."""

import numpy as np
import paddle
from paddle.nn import functional

from tools.paddle_cases.arithmetic import each
from tools.paddle_cases.draw import RAW, Draw, Value, case


@case(draws=2)
def inverse_functions(g: Draw) -> Value:
    edges = g.input(np.array([0, 1, -1, 0.999, -0.9999, 1e-9], "float32"))
    return [
        paddle.asinh(g.floats([30], -50, 50)),
        paddle.acosh(g.floats([30], 1, 50)),
        each(paddle, "atanh erfinv", g.floats([40], -1, 1)),
        paddle.erfinv(edges),
        paddle.heaviside(g.floats([3, 9]).round(), g.floats([9], fixed=True)),
    ]


@case("pir", draws=2)
def randomised_relu(g: Draw) -> Value:
    return functional.rrelu(g.floats([20]), g.real(0, 0.3), g.real(0.4, 1), training=False)


@case(RAW, draws=2)
def randomised_relu_with_noise(g: Draw) -> Value:
    slopes = {"lower": g.real(0, 0.3), "upper": g.real(0.4, 1)}
    return g.op("rrelu", {"X": g.floats([20])}, "Out -Noise", is_test=True, **slopes)


@case(draws=4)
def closeness(g: Draw) -> Value:
    values = g.uniform([4, 9])
    values[0, 0] = np.nan
    x, y = g.input(values), g.input(values + g.uniform([4, 9], -0.2, 0.2))
    a, b = g.floats([3, 4]), g.floats([4], fixed=True)
    return [
        each(paddle, "isclose allclose", x, y, g.real(0, 0.1), g.turn(0.05, 1.0), g.flag()),
        [paddle.dist(a, b, order) for order in (0, 1, 2, 3.5, np.inf, -np.inf)],
    ]


@case("pir", draws=4)
def shifts(g: Draw) -> Value:
    dtype = g.turn("int32", "int64")
    x, amounts = g.integers([30], -999, 999, dtype), g.integers([30], 0, 20, dtype)
    names = "bitwise_left_shift bitwise_right_shift"
    return [each(paddle, names, x, amounts, is_arithmetic) for is_arithmetic in (True, False)]


@case("pir", draws=2)
def mask_arithmetic(g: Draw) -> Value:
    names = "add multiply greater_than greater_equal less_than less_equal"
    return each(paddle, names, g.booleans([5, 6]), g.booleans([5, 6]))


@case("pir", draws=2)
def scalars_along_an_axis(g: Draw) -> Value:
    x, axis = g.floats([]), -g.index
    return [
        each(functional, "softmax log_softmax", x, axis),
        each(paddle, "cumsum logcumsumexp argmax argmin argsort mode", x, axis),
        paddle.cumprod(x, 0),
        each(paddle, "cumsum argmax", x),
        each(paddle, "topk kthvalue", x, 1, axis),
    ]


@case()
def running_extremes(g: Draw) -> Value:
    shape = g.shape()
    x, axis = g.floats(shape), g.axis(len(shape))
    return [
        each(paddle, "cummax cummin", x.round(), axis, g.pick("int32", "int64")),
        paddle.logcumsumexp(x, g.pick(None, axis)),
        paddle.mode(x.round(), axis, g.flag()),
    ]


@case(RAW, draws=4)
def running_log_sums_either_way(g: Draw) -> Value:
    x = g.floats([3, 6])
    return g.op("logcumsumexp", {"X": x}, axis=1, exclusive=g.turn(False, True), reverse=g.flag())


@case(draws=6)
def counts(g: Draw) -> Value:
    x, rows = g.integers([20], 0, 6), g.integers([12, 2], 0, 1)
    weights = g.turn(None, g.floats([20]))
    return [
        paddle.bincount(x, weights, g.pick(0, 11)),
        paddle.unique_consecutive(rows, True, True, g.turn(None, 0, 1)),
    ]


@case()
def lesser_products(g: Draw) -> Value:
    shape = [*g.numbers(2, 4, 5), 2]
    axis = g.number(0, 2)
    shape[axis] = 3
    a, b = g.floats(shape, fixed=[axis]), g.floats(shape, fixed=[axis])
    weight, bias = g.weight([2, 3, 4]), g.pick(None, g.weight([1, 2]))
    return [
        paddle.cross(a, b, g.turn(axis, 9)),
        paddle.kron(g.floats(g.shape(1, 3)), g.floats(g.shape(1, 3))),
        paddle.linalg.det(g.floats([2, 3, 3], fixed=[1, 2])),
        functional.bilinear(g.floats([5, 3], fixed=[1]), g.floats([5, 4], fixed=[1]), weight, bias),
    ]


@case()
def lesser_diagonals(g: Draw) -> Value:
    x, offset, sides = g.floats([3, 4, 5], fixed=[2]), g.number(-2, 2), g.numbers(2, 3, 6)
    axes = [int(axis) for axis in g.rng.permutation(3)[:2]]
    return [
        # Paddle 2.6 takes a trace's axes in ascending order.
        paddle.trace(x, offset, *(sorted(axes) if g.writer == "legacy" else axes)),
        functional.diag_embed(x, offset, *map(int, g.rng.permutation(4)[:2])),
        each(paddle, "tril_indices triu_indices", *sides, offset),
    ]


@case("pir")
def norm_pool(g: Draw) -> Value:
    x, order = g.floats([2, 3, 9, 8], 0, 3, fixed=[1]), g.turn(2.0, 1.0, 3.0, 1.5)
    return functional.lp_pool2d(x, order, g.numbers(2, 2, 3), 2, g.number(0, 1), g.flag())


@case()
def adaptive_peaks(g: Draw) -> Value:
    image, volume = g.floats([2, 3, *g.numbers(2, 3, 11)]), g.floats([1, 2, *g.numbers(3, 2, 6)])
    return [
        functional.adaptive_max_pool2d(image.round(), g.numbers(2, 1, 5), return_mask=True),
        functional.adaptive_max_pool3d(volume, g.numbers(3, 1, 3), return_mask=True),
    ]


@case(draws=2)
def printed(g: Draw) -> Value:
    return paddle.static.Print(g.floats([2])) * 2


@case()
def fused_linear(g: Draw) -> Value:
    split, activation = g.turn(1, 2), g.pick("", "relu")
    inputs = {
        "Input": g.floats([2, 3, 4], fixed=[1, 2]),
        "W": g.weight([12 if split == 1 else 4, 5]),
        "Bias": g.weight([5]) if activation or g.flag() else None,
    }
    if g.writer == "pir":
        return paddle._C_ops.fc(*inputs.values(), split, activation, False)
    return g.op("fc", inputs, in_num_col_dims=split, activation_type=activation)


@case()
def scales_that_are_data(g: Draw) -> Value:
    x, mode = g.floats([2, 3, 7, 9], fixed=[1]), g.turn("bilinear", "nearest", "bicubic")
    scales = g.floats([2], 0.4, 3, fixed=True)
    corners = mode != "nearest" and g.flag()
    return functional.interpolate(x, None, scales, mode, corners, g.number(0, 1))


@case("pir", draws=4)
def antialiased(g: Draw) -> Value:
    x, mode = g.floats([2, 3, 12, 9], fixed=[1]), g.turn("bilinear", "bicubic")
    return functional.interpolate(x, g.numbers(2, 2, 15), mode=mode, antialias=True)


@case("pir", draws=6)
def axes_that_are_data(g: Draw) -> Value:
    x, keep = g.floats(g.numbers(3, 2, 4)), g.flag()
    listed, one = g.sizes(g.axes(3), "int64"), g.sizes([g.axis(3)], "int64")
    return [
        [getattr(paddle, name)(x, listed, keepdim=keep) for name in ("sum", "max", "min", "prod")],
        each(paddle, "argmax argmin", x, one, keep),
        paddle.cumsum(x, one),
        paddle.unsqueeze(x, g.sizes([g.axis(4), g.axis(5)], "int64")),
        paddle.squeeze(g.floats([3, 1, 2, 1]), g.sizes([g.pick(1, -1)], "int64")),
    ]
