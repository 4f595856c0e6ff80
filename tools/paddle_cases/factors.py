"""Matrix factors and alignment losses. Where signs or orders are open, a case removes them."""

import numpy as np
import paddle
from paddle import linalg
from paddle.nn import functional

from tools.paddle_cases.draw import Draw, Value, case


def sides(g: Draw) -> list[int]:
    return g.turn([5, 3], [2, 4, 4], [2, 1, 3, 6], [1, 1])


@case()
def lu_and_qr(g: Draw) -> Value:
    x = g.floats(sides(g), fixed=[-2, -1])
    lu, pivots, faults = linalg.lu(x, get_infos=True)
    return [
        [lu, pivots, faults.flatten(), linalg.lu_unpack(lu, pivots)],
        [linalg.qr(x), linalg.qr(x, "complete"), linalg.qr(x, "r")],
    ]


@case()
def singular_values(g: Draw) -> Value:
    x = g.floats(sides(g), fixed=[-2, -1])
    (u, values, v), (whole, _, _) = linalg.svd(x), linalg.svd(x, full_matrices=True)
    square = paddle.matmul(whole, whole, transpose_y=True)
    return [values, u.abs(), v.abs(), (u * values.unsqueeze(-2)) @ v, square, linalg.pinv(x)]


@case(draws=6)
def eigenvalues(g: Draw) -> Value:
    x = g.floats(g.turn([4, 4], [2, 7, 7], [1, 1]), fixed=[-2, -1])
    (values, vectors), (spectrum, directions) = linalg.eigh(x, g.pick("L", "U")), linalg.eig(x)
    parts = [spectrum.real(), spectrum.imag(), linalg.eigvals(x).abs(), directions.abs()]
    return [values, vectors.abs(), linalg.eigvalsh(x), [part.sort() for part in parts]]


@case(draws=6)
def ranks(g: Draw) -> Value:
    low = np.round(g.uniform([3, 5, 2])) @ np.round(g.uniform([3, 2, 5]))
    x, mirrored = g.input(low), g.input(low + low.transpose(0, 2, 1))
    bound = g.turn(None, 6.5, g.floats([3], 1, 12))
    return [linalg.matrix_rank(x, bound), linalg.matrix_rank(mirrored, 0.01, hermitian=True)]


@case(draws=6)
def least_squares(g: Draw) -> Value:
    rows, columns = g.turn((6, 3), (3, 5), (4, 4))
    x, y = g.floats([2, rows, columns], fixed=True), g.floats([2, rows, 2], fixed=True)
    return linalg.lstsq(x, y, driver=g.pick("gelsd", "gelss"))


@case("pir", draws=4)
def later_factors(g: Draw) -> Value:
    x, y = g.floats([2, 4, 4], fixed=True), g.floats([2, 4, 3], fixed=True)
    return [
        linalg.svdvals(y),
        linalg.lu_solve(y, *linalg.lu(x), g.turn("N", "T")),
        linalg.matrix_rank(x, atol=g.real(1, 3), rtol=g.turn(None, 0.4)),
    ]


@case(draws=6)
def alignment_losses(g: Draw) -> Value:
    blank = g.turn(0, 3)
    labels = g.input(g.rng.integers(1, 3, [6, 4]).astype("int32"))
    steps, counts = np.array(g.numbers(6, 3, 9)), np.array(g.numbers(6, 1, 4))
    steps[0], counts[0] = 9, 4
    chances = functional.log_softmax(g.floats([6, 9, 5, 4], fixed=[3]))
    lengths = [g.input(own.astype("int32")) for own in (steps, counts)]
    logits = g.floats([9, 6, 4], fixed=True)
    return [
        functional.ctc_loss(logits, labels, g.input(steps), g.input(counts), blank, "none"),
        functional.rnnt_loss(chances, labels, *lengths, blank, 0.0, "none"),
    ]


@case(draws=4)
def overlaps_and_volumes(g: Draw) -> Value:
    frames = g.floats(g.turn([5, 4], [3, 2, 5, 4]), fixed=True)
    pooled = functional.max_pool3d(g.floats([2, 2, 4, 6, 4], fixed=True), 2, return_mask=True)
    return [
        [paddle.signal.overlap_add(frames, g.number(1, 2), axis) for axis in (0, -1)],
        functional.max_unpool3d(*pooled, 2),
    ]


@case(draws=4)
def spectral_norm(g: Draw) -> Value:
    axis, steps = g.turn(0, 1), g.number(0, 3)
    x, u, v = g.floats([4, 4, 3], fixed=True), g.weight([4]), g.weight([12])
    if g.writer == "pir":
        return paddle._C_ops.spectral_norm(x, u, v, axis, steps, 1e-12)
    return g.op("spectral_norm", {"Weight": x, "U": u, "V": v}, dim=axis, power_iters=steps)
