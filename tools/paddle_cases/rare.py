"""Functions that networks seldom keep for inference: losses, special functions and graphs."""

import numpy as np
import paddle
from paddle import geometric, linalg
from paddle.nn import functional
from paddle.vision import ops

from tools.paddle_cases.arithmetic import each
from tools.paddle_cases.draw import RAW, Draw, Value, case


@case(draws=4)
def losses(g: Draw) -> Value:
    x, shares, truth = g.floats([4, 6]), g.floats([4, 6], 0.01, 0.99), g.floats([4, 6], 0, 1)
    column = [g.floats([5, 1], 0, 1, fixed=[1]) for _ in range(2)]
    return [
        functional.binary_cross_entropy(shares, truth, reduction="none"),
        functional.binary_cross_entropy_with_logits(x, truth, reduction="none"),
        functional.smooth_l1_loss(x, truth, "none", g.real(0.5, 2)),
        functional.kl_div(x, functional.relu(truth - 0.2), "none"),
        functional.log_loss(*column, g.real(0.001, 0.1)),
        functional.label_smooth(truth, g.turn(None, g.floats([1, 6], 0, 1)), g.real(0, 0.5)),
    ]


@case(draws=6)
def class_losses(g: Draw) -> Value:
    x, labels = g.floats([5, 4], fixed=[1]), g.integers([5], 0, 3, "int64")
    weights = g.pick(None, g.floats([4], 0.1, 2))
    return [
        functional.cross_entropy(x, labels, ignore_index=2, reduction="none"),
        functional.cross_entropy(x, g.floats([5, 4], 0, 1), soft_label=True, reduction="none"),
        functional.nll_loss(x, labels, weights, 1, g.turn("none", "mean", "sum")),
    ]


@case(draws=2)
def gamma_functions(g: Draw) -> Value:
    x = g.input(
        np.concatenate([g.uniform([30], 0.01, 40), g.uniform([9], 0.1, 0.9) - range(1, 10)])
    )
    return each(paddle, "lgamma digamma", x.astype("float32"))


@case(draws=4)
def polygamma(g: Draw) -> Value:
    values = np.concatenate([g.uniform([20], 0.3, 30), g.uniform([6], 0.2, 0.4) - range(1, 7)])
    x = g.input(values.astype("float32"))
    return [paddle.polygamma(x, order).abs().log() for order in (1, 2, 3, 8)] + [
        paddle.polygamma(x, 2)
    ]


@case("pir", draws=6)
def incomplete_gamma(g: Draw) -> Value:
    most = g.turn(2, 30, 3000)
    a = g.uniform([40], 0.01, most).astype("float64")
    y = np.abs(a + g.uniform([40], -4, 4) * np.sqrt(a)) * (np.arange(40) > 0)
    return paddle.gammaincc(g.input(a), g.input(y)).log().astype("float32")


@case(draws=2)
def next_floats(g: Draw) -> Value:
    x = g.input(np.array([0, 0, 1, 1, -1, -1, 3, -0.75, np.nan, 2], "float32"))
    y = g.input(np.array([1, -1, 2, 0, -2, 5, 3, 0, 1, np.nan], "float32"))
    steps = paddle.nextafter(x, y).astype("float64") - x.astype("float64")
    return [(steps * 2.0**23).astype("float32"), steps.sign().astype("float32")]


@case(draws=8)
def diagonals_replaced(g: Draw) -> Value:
    shape, offset = g.turn([4, 5], [3, 4, 5], [5, 3, 4], [3, 4, 2, 5]), g.number(-1, 1)
    axes = [int(axis) for axis in g.rng.permutation(len(shape))[:2]]
    values = np.diagonal(np.zeros(shape), offset, *axes).shape
    x, y = g.floats(shape, fixed=True), g.floats(values, fixed=True)
    return paddle.diagonal_scatter(x, y, offset, *axes)


@case(RAW, draws=8)
def diagonals_filled(g: Draw) -> Value:
    shape = g.turn([4, 5], [9, 3], [8, 3], [3, 3, 3])
    wrap = len(shape) > 2 or shape[0] == 9
    return g.op(
        "fill_diagonal", {"X": g.floats(shape)}, value=7.5, offset=g.number(-1, 1), wrap=wrap
    )


@case("pir legacy3", draws=16)
def fractional_pools(g: Draw) -> Value:
    axes = g.pick(2, 3)
    x = g.floats([2, 3, *g.numbers(axes, 8, 17)], fixed=[0, 1])
    pool = functional.fractional_max_pool2d if axes == 2 else functional.fractional_max_pool3d
    kernel = g.turn(None, g.numbers(axes, 1, 3))
    return pool(x, g.numbers(axes, 2, 6), kernel, g.real(0.05, 0.95), return_mask=True)


@case("pir", draws=2)
def bessel_functions(g: Draw) -> Value:
    return [
        each(paddle, "i0 i1", g.floats([30], -5, 5)),
        each(paddle, "i0e i1e", g.floats([40], -60, 60)),
    ]


@case("pir", draws=2)
def signs_and_gates(g: Draw) -> Value:
    x, y = g.floats([3, 8]), g.input(np.array([0, -0.0, 1, -2, 3, -4, 5, -6], "float32"))
    return [
        paddle.copysign(x, y),
        paddle.angle(x),
        paddle.angle(paddle.complex(x, g.floats([3, 8]))),
        paddle.gammaln(x.abs()),
        paddle.divide(x * 9, g.floats([3, 8], 1, 2), rounding_mode="trunc"),
        paddle.reduce_as(x, g.floats([1, 8], fixed=True)),
        paddle.baddbmm(
            g.floats([2, 3, 5]), g.floats([2, 3, 4]), g.floats([2, 4, 5]), beta=0.5, alpha=2
        ),
        functional.embedding(
            g.integers([4], 0, 2, "int64"), g.weight([3, 2]), scale_grad_by_freq=True
        ),
    ]


@case("pir", draws=4)
def middles(g: Draw) -> Value:
    values = g.uniform([3, g.turn(6, 7)])
    x, holes = g.input(values), g.input(np.where(values > 1.5, np.nan, values))
    keep = g.flag()
    return [
        [paddle.median(z, axis, keep) for z in (x, holes) for axis in (None, 1)],
        paddle.median(x, 1, keep, mode="min"),
        [paddle.nanmedian(holes, axis, keep) for axis in (None, 1)],
        each(paddle, "var std", x, 1, g.flag(), keep),
        paddle.nansum(holes, 1),
    ]


@case(draws=4)
def matrices(g: Draw) -> Value:
    square = g.input(g.uniform([2, 4, 4], -1, 1) + 3 * np.eye(4, dtype="float32"), fixed=True)
    right, upper = g.floats([2, 4, 3], fixed=True), g.flag()
    return [
        [linalg.matrix_power(square, power) for power in (0, 1, 5, -2)],
        linalg.triangular_solve(square, right, upper, g.flag(), g.flag()),
        linalg.cholesky_solve(right, square, upper),
        linalg.multi_dot([g.floats([2, 3]), g.floats([3, 4]), g.floats([4, 5])]),
        linalg.slogdet(g.floats([2, 3, 3], fixed=[1, 2])),
    ]


@case(draws=4)
def counts_and_choices(g: Draw) -> Value:
    rows = [g.floats([4, 3]) for _ in range(3)]
    return [
        paddle.histogram(g.floats([50]), g.number(1, 9), *g.turn((0, 0), (-1, 2))),
        paddle.multiplex(rows, g.integers([4, 1], 0, 2, "int32", fixed=[1])),
        paddle.renorm(rows[0], g.real(1, 3), g.number(0, 1), 3.0),
        paddle.shard_index(g.integers([6, 1], 0, 19, "int64", fixed=[1]), 20, 3, g.number(0, 2)),
        paddle.logspace(g.real(-1, 0), g.real(1, 2), g.number(2, 9), g.real(1.5, 9)),
        functional.gather_tree(*(g.integers([5, 2, 3], 0, most, "int64") for most in (99, 2))),
    ]


@case(draws=8)
def messages(g: Draw) -> Value:
    x, (sources, targets) = g.floats([5, 3]), (g.integers([7], 0, 3, "int64") for _ in range(2))
    way, segments = g.turn("sum", "mean", "max", "min"), g.input(np.array([0, 0, 2, 2, 3]))
    return [
        geometric.send_u_recv(x, sources, targets, way),
        geometric.send_ue_recv(x, g.floats([7, 3]), sources, targets, g.pick("add", "mul"), way),
        geometric.send_uv(x, g.floats([5, 3]), sources, targets, g.pick("add", "mul")),
        getattr(geometric, f"segment_{way}")(x, segments),
    ]


@case("pir", draws=4)
def whole_pixel_regions(g: Draw) -> Value:
    x, starts = g.floats([2, 12, 9, 11], fixed=[1]), g.uniform([5, 2], -3, 14)
    regions = g.input(np.concatenate([starts, starts + g.uniform([5, 2], 0, 12)], 1), fixed=[1])
    counts = g.input(np.array([2, 3], "int32"))
    return each(ops, "roi_pool psroi_pool", x, regions, counts, (2, 3), g.turn(0.5, 1.0))


@case("legacy", draws=4)
def old_whole_pixel_regions(g: Draw) -> Value:
    x, starts = g.floats([2, 12, 9, 11], fixed=[1]), g.uniform([5, 2], -3, 14)
    regions = g.input(np.concatenate([starts, starts + g.uniform([5, 2], 0, 12)], 1), fixed=[1])
    inputs = {"X": x, "ROIs": regions, "RoisNum": g.input(np.array([2, 3], "int32"))}
    options = {"pooled_height": 2, "pooled_width": 3, "spatial_scale": g.turn(0.5, 1.0)}
    return [
        g.op("roi_pool", inputs, "Out -Argmax:int64", **options),
        g.op("psroi_pool", inputs, output_channels=2, **options),
    ]


@case("legacy", draws=2)
def old_angles(g: Draw) -> Value:
    x = g.floats([3, 8])
    return [paddle.angle(x), paddle.angle(paddle.complex(x, g.floats([3, 8])))]


@case(draws=2)
def random_numbers(g: Draw) -> Value:
    """Each result is certain, or all but."""
    size, chances = [4000], g.input(np.array([[0, 0, 2, 0], [3, 0, 0, 0]], "float32"))
    moments = [(paddle.uniform(size, min=1, max=5), 3), (paddle.normal(2.0, 3.0, size), 2)]
    moments += [(paddle.randint(2, 5, size).astype("float32"), 3)]
    return [
        [[(x.mean() - mean).abs() < 0.3, ((x - mean) ** 2).mean() > 4] for x, mean in moments],
        paddle.sort(paddle.randperm(9)),
        paddle.bernoulli(chances.clip(0, 1)),
        paddle.multinomial(chances, 3, replacement=True),
        paddle.multinomial(chances),
        functional.gumbel_softmax(chances * 99, hard=True),
    ]


@case("pir", draws=8)
def random_counts_and_waits(g: Draw) -> Value:
    """Whether each sample's mean and variance are near their distribution's."""
    mean, size = g.turn(0.4, 3.0, 40.0, 5000.0), [20000]
    x, count = g.input(np.full(size, mean, "float32")), np.ceil(mean * 2)
    samples = [
        (paddle.poisson(x), mean, mean),
        (paddle.standard_gamma(x), mean, mean),
        (paddle.binomial((x * 2).ceil(), x * 0 + 0.3), count * 0.3, count * 0.21),
        ((x * 1).exponential_(2.0), 0.5, 0.25),
        ((x * 1).random_(2, 7), 4, 2),
    ]
    return [
        [(own.mean() - middle).abs() < 0.04 * spread**0.5, (own.var() / spread - 1).abs() < 0.15]
        for own, middle, spread in ((z.astype("float32"), m, float(v)) for z, m, v in samples)
    ] + [paddle.poisson(x * 0).max(), paddle.binomial(x * 0 + 9, x * 0 + 1).min()]


@case(RAW, draws=2)
def random_counts_and_moves(g: Draw) -> Value:
    x = g.input(np.full([20000], 3, "float32"))
    (waits,) = g.op("exponential", {"X": g.floats([20000])}, **{"lambda": 2.0})
    means = [(paddle.poisson(x).mean() - 3).abs() < 0.1, (waits.mean() - 0.5).abs() < 0.03]
    return [means, g.op("memcpy", {"X": g.floats([3, 2])}, dst_place_type=0)]


@case("pir", draws=4)
def closed_ranges_and_moves(g: Draw) -> Value:
    return [
        paddle.range(g.number(-3, 3), 9, g.turn(1, 1.5)),
        paddle.range(7, g.sizes([g.number(-4, 2)])[0], -2, dtype="int32"),
        (g.floats([3, 2]) * 2).cpu(),
    ]


@case(draws=4)
def attributes_that_are_data(g: Draw) -> Value:
    x = g.floats([2, 5, 6])
    steps = g.sizes([g.number(1, 3)])
    axis, other = g.sizes([g.turn(1, 2)]), g.floats(g.turn([2, 3, 6], [2, 5, 1]), fixed=[])
    return [
        paddle.strided_slice(x, [2], [0], [6], steps),
        paddle.concat([g.input(g.uniform([2, 5, 6])), other], axis) if g.index % 2 else other + 1,
    ]


@case("pir", draws=6)
def computed_filters(g: Draw) -> Value:
    taps, groups = g.turn((1, 1), (3, 1), (2, 2))
    x, filters = (
        g.floats([2, 4, 6, 7], fixed=[1]),
        g.floats([6, 4 // groups, taps, taps], fixed=[1]),
    )
    return functional.conv2d(x, filters, None, g.number(1, 2), g.number(0, 1), 1, groups)


@case(RAW, draws=6)
def polygon_suppression(g: Draw) -> Value:
    corners = g.turn(4, 8, 12)
    turns = (np.arange(corners) + g.uniform([2, 40, corners], 0, 0.8)) * 2 * np.pi / corners
    spokes = np.stack([np.cos(turns), np.sin(turns)], -1) * g.uniform([2, 40, corners, 1], 3, 9)
    polygons = (g.uniform([2, 40, 1, 2], 0, 20) + spokes).reshape(2, 40, -1).astype("float32")
    inputs = {"BBoxes": g.input(polygons, fixed=[2]), "Scores": g.floats([2, 3, 40], 0, 1)}
    limits = {"nms_top_k": 30, "keep_top_k": -1, "background_label": -1, "normalized": False}
    thresholds = {"score_threshold": 0.2, "nms_threshold": g.real(0.1, 0.5), "nms_eta": 1.0}
    return g.op(
        "multiclass_nms3", inputs, "Out Index:int32 NmsRoisNum:int32", **limits, **thresholds
    )
