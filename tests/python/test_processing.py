"""Preparation and reduction in the graph."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto

import scull
from scull import ArgMax, Preparation, Threshold, TopK

PICTURES = np.random.default_rng(0).integers(0, 256, (2, 12, 20, 3), np.uint8)


@pytest.fixture
def negation(make_model):
    return lambda *shape: make_model([("Neg", "x", "y")], {"x": (TensorProto.FLOAT, shape)}, ["y"])


def planar(pictures):
    return -pictures.transpose(0, 3, 1, 2).astype("f4")


def test_channels_are_ordered_and_normalised(negation, device):
    steps = Preparation(channels=[2, 1, 0], mean=[1, 2, 3], std=4)
    model = scull.Model(negation("n", 3, "h", "w"), device, prepare={"x": steps})
    assert model.inputs == [("x", "uint8", (None,) * 4)]
    expected = planar((PICTURES[..., ::-1] - np.float32([1, 2, 3])) / 4)
    np.testing.assert_array_equal(model.run({"x": PICTURES})["y"], expected)
    with_alpha = np.concatenate([PICTURES, PICTURES[..., :1]], 3)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).run({"x": with_alpha})["y"], expected
    )


@pytest.mark.parametrize("way", ["own", "fixed", "per run", "channels last"])
def test_half_the_size_is_the_mean_of_four_pixels(negation, device, way):
    shape = {"own": ("n", 3, 6, 10), "channels last": ("n", 6, 10, 3)}.get(way, ("n", 3, "h", "w"))
    steps = Preparation(size=(6, 10) if way == "fixed" else None, size_per_run=way == "per run")
    model = scull.Model(negation(*shape), device, prepare={0: steps})
    size = {"x.size": np.array([6, 10])} if way == "per run" else {}
    means = (PICTURES.reshape(2, 6, 2, 10, 2, 3).sum((2, 4), "i4") + 2) // 4
    expected = -means if way == "channels last" else planar(means)
    np.testing.assert_array_equal(model.run({"x": PICTURES, **size})["y"], expected)


def test_crops_are_cut_turned_and_padded(negation, device):
    steps = Preparation(crop=True, pad=True, size_per_run=True, mean=100)
    model = scull.Model(negation("n", 3, 5, "w"), device, prepare={"x": steps})
    assert [info.name for info in model.inputs] == ["x", "x.quads", "x.widths", "x.size"]
    quads = np.float32([[[2, 1], [10, 1], [10, 6], [2, 6]], [[9, 2], [9, 8], [4, 8], [4, 2]]])
    picture = PICTURES[:1].astype("f4") - 100
    for width in (9, 30):
        given = {"x.quads": quads, "x.widths": np.int32([8, 6]), "x.size": np.array([5, width])}
        expected = np.zeros((2, 5, width, 3), "f4")
        expected[0, :, :8], expected[1, :, :6] = (
            picture[0, 1:6, 2:10],
            np.rot90(picture[0, 2:8, 5:10]),
        )
        np.testing.assert_array_equal(
            model.run({"x": PICTURES[:1], **given})["y"], planar(expected)
        )


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x.size": np.array([4, 9])}, "size given"),
        ({"x.size": np.array([5, 0])}, "side"),
        ({"x.size": np.array([5, -3])}, "preparation"),
        ({"x.size": np.array([5, 10**12])}, "side"),
        ({"x": PICTURES}, r"shape \[1, "),
        ({"x": PICTURES[:1, :0]}, "side"),
        ({"x": PICTURES[:1, ..., :2]}, "channels"),
        ({"x.widths": np.int32([1, 2])}, "widths"),
    ],
)
def test_bad_pictures_and_sizes_are_named(negation, device, changed, message):
    steps = Preparation(crop=True, pad=True, size_per_run=True)
    model = scull.Model(negation("n", 3, 5, "w"), device, prepare={"x": steps})
    good = {"x": PICTURES[:1], "x.quads": np.zeros((1, 4, 2), "f4")}
    good |= {"x.widths": np.int32([9]), "x.size": np.array([5, 9])}
    with pytest.raises(scull.Error, match=message):
        model.run(good | changed)
    assert (model.run(good)["y"] == planar(PICTURES[:1, :1, :1])).all()


def test_outputs_are_reduced(negation, device):
    x = np.random.default_rng(0).standard_normal((2, 5, 300), np.float32)
    x[0, 0, [70, 200]] = -9

    def reduced(reduction):
        return scull.Model(negation("n", 5, "c"), device, reduce={"y": reduction}).run({"x": x})

    order = np.argsort(x, kind="stable")[..., :3]
    for reduction, expected in [
        (Threshold(0.5), {"y.mask": -x > 0.5}),
        (ArgMax(), {"y.indices": x.argmin(-1), "y.values": -x.min(-1)}),
        (ArgMax(1), {"y.indices": x.argmin(1), "y.values": -x.min(1)}),
        (TopK(3), {"y.indices": order, "y.values": -np.take_along_axis(x, order, -1)}),
    ]:
        np.testing.assert_equal(reduced(reduction), expected)


@pytest.mark.parametrize("classes", [300, "c"])
def test_the_peak_of_a_softmax(make_model, device, classes):
    path = make_model([("Softmax", "x", "y")], {"x": (TensorProto.FLOAT, ["n", classes])}, ["y"])
    x = 5 * np.random.default_rng(0).standard_normal((7, 300), np.float32)
    outputs = scull.Model(path, device, reduce={0: ArgMax()}).run({"x": x})
    np.testing.assert_array_equal(outputs["y.indices"], x.argmax(1), strict=True)
    peaks = np.exp(x.max(1)) / np.exp(x.astype("f8")).sum(1)
    np.testing.assert_allclose(outputs["y.values"], peaks, 1e-5)


@pytest.mark.parametrize(
    ("shape", "steps", "message"),
    [
        ((1, 3, 4, 4), {"prepare": {"z": Preparation()}}, "no input 'z': it has 'x'"),
        ((1, 3, 4, 4), {"prepare": {"x": Preparation(), 0: Preparation()}}, "twice"),
        ((1, 3, 4, 4), {"prepare": {0: Preparation(size=(4, 5))}}, r"size \[4, 5\]"),
        ((1, 3, 4, 4), {"prepare": {0: Preparation(mean=[1, 2])}}, "3 channels, and mean has 2"),
        ((1, 3, 4, 4), {"prepare": {0: Preparation(std=0)}}, "std of 0"),
        ((1, 3, "h", 4), {"prepare": {0: Preparation(crop=True)}}, "crops need a size"),
        ((1, 300), {"prepare": {0: Preparation()}}, "no batch of pictures"),
        ((1, 300), {"reduce": {1: ArgMax()}}, "no output 1"),
        ((1, 300), {"reduce": {0: ArgMax(-3)}}, "no axis -3"),
        ((1, 300), {"reduce": {0: TopK(301)}}, "cannot reduce 'y'"),
    ],
)
def test_what_does_not_fit_the_model_is_refused_at_load(negation, shape, steps, message):
    with pytest.raises(scull.Error, match=message):
        scull.Model(negation(*shape), **steps)
