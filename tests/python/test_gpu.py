"""Tensors, streams and memory on a GPU or the emulator. test_torch.py tests their order."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

import scull
from scull.inference import Config, XpuConfig, create_predictor

pytestmark = pytest.mark.usefixtures("gpu")
X = np.array([[1, 0, -1], [2, 1, 0.5]], np.float32)
DETERMINISTIC = {"cudnn_deterministic": True}
MIB = 1 << 20


@pytest.fixture
def device():
    gc.collect()
    return scull.gpu.Gpu()


class Foreign:
    """Another library's tensor: it has only DLPack, perhaps from before version 1."""

    def __init__(self, tensor, is_old=False):
        self.tensor, self.is_old, self.shape, self.streams = tensor, is_old, tensor.shape, []

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, stream=None, **newer):
        if self.is_old and newer:
            raise TypeError("unexpected keyword")
        self.streams.append(stream)
        self.tensor.synchronize()
        return self.tensor.__dlpack__(stream=-1, **newer)


def test_the_gpu_describes_itself(device):
    info = device.info()
    assert device in set(scull.gpu.devices())
    assert info.multiprocessors > 0
    assert info.threads_per_block == 1024
    assert info.driver_version
    most_urgent, least = info.stream_priorities
    assert (device.stream(most_urgent).priority, device.stream().priority) == (most_urgent, least)


def test_only_a_with_block_changes_the_current_device(product, device):
    def work():
        scull.Model(product, "gpu").run({"x": device.from_host(X)})["y"].numpy()
        before = scull.gpu.current_device()
        with device:
            inside = scull.gpu.current_device()
        return before, inside, scull.gpu.current_device()

    assert ThreadPoolExecutor(1).submit(work).result() == (None, device.ordinal, None)


@pytest.mark.parametrize("memory", ["device", "pinned", "managed"])
def test_copies_and_fills_reach_every_kind_of_memory(device, memory, product, weights):
    stream, there, back = (
        device.stream(),
        device.zeros(X.shape, memory=memory),
        device.zeros(X.shape),
    )
    assert (there.memory, there.numpy().any()) == (memory, False)
    there.copy_from(device.from_host(X, memory), stream)
    back.copy_from(there)
    assert_array_equal(back.numpy(), X)
    assert_array_equal(np.from_dlpack(there, device="cpu"), X)
    assert_array_equal(scull.Model(product, "gpu").run({"x": there})["p"].numpy(), X @ weights)
    there.fill(0xFF, stream)
    assert np.isnan(there.numpy()).all()
    with pytest.raises(scull.Error, match=r"cannot copy f32\[2, 3\] to f32\[3\]"):
        device.zeros([3]).copy_from(there)


def test_numpy_writes_pinned_memory_in_place(device):
    pinned = device.zeros(X.shape, memory="pinned")
    np.from_dlpack(pinned)[:] = X
    assert_array_equal(pinned.numpy(), X)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_foreign_tensor_is_asked_for_on_the_runs_stream(product, weights, device, is_old):
    context, stream = scull.Model(product, "gpu").context(), device.stream()
    x = Foreign(device.from_host(X), is_old)
    for chosen in (stream, 0):
        context.set_stream(chosen)
        assert_array_equal(context.run({"x": x})["p"].numpy(), X @ weights)
    assert x.streams == [stream.handle, 1]
    context.synchronize()
    used = device.memory().used
    del x
    assert device.memory().used < used


@pytest.mark.parametrize("keeps", [False, True], ids=["addresses recur", "addresses vary"])
def test_a_repeated_shape_follows_its_tensors(layers, device, keeps):
    model = scull.Model(layers, "gpu", flags=DETERMINISTIC)
    context, kept, x = model.context(), [], device.zeros([5, 64])
    context.set_stream(device.stream())
    for run, values in enumerate(np.random.default_rng(0).standard_normal((24, 5, 64), np.float32)):
        x = device.zeros([5, 64]) if keeps else x
        x.copy_from(device.from_host(values))
        y = (context.tune if run == 3 else context.run)({"x": x})["y"]
        kept.append((x, y if keeps else device.from_host(y.numpy()), values))
    for _, y, values in kept:
        assert_array_equal(y.numpy(), model.run({"x": values})["y"])


def test_an_output_never_shares_memory(make_model, device):
    nodes = [("Identity", "x", "same"), ("Neg", "x", "y"), ("Identity", "y", "twin")]
    path = make_model(nodes, {"x": (TensorProto.FLOAT, ["n", 3])}, ["same", "y", "twin"])
    model, x = scull.Model(path, "gpu"), device.from_host(X)
    same, y, twin = model.run({"x": x}).values()
    x.fill(0)
    y.fill(0)
    assert_array_equal(same.numpy(), X)
    assert_array_equal(twin.numpy(), -X)
    assert model.run({"x": device.zeros([0, 3])})["y"].numpy().shape == (0, 3)


@pytest.mark.parametrize("trips", [0, 1, 40])
def test_a_loop_keeps_its_tensors_on_the_gpu(loop, device, trips):
    x = np.random.default_rng(1).standard_normal((3, 8), np.float32)
    inputs = {"x": x, "trips": np.array(trips)}
    expected = scull.Model(loop, "reference").run(inputs)["y"]
    context = scull.Model(loop, "gpu").context()
    # tanh keeps the values within 1, and the loop contracts, so errors do not add up.
    assert_allclose(context.run(inputs)["y"], expected, atol=1e-5)
    assert_allclose(
        context.run(inputs | {"x": device.from_host(x)})["y"].numpy(), expected, atol=1e-5
    )
    # A few buffers of 256 bytes for each of the loop's values, however many trips it makes.
    assert context.arena_bytes <= 4096


def test_a_bad_index_is_reported_once_by_whoever_looks_first(make_model, weights, device):
    path = make_model(
        [("Gather", "w x", "y")], {"x": (TensorProto.INT64, [1])}, ["y"], w=weights.astype("i8")
    )
    context = scull.Model(path, "gpu").context()
    good, bad = ({"x": device.from_host(np.array([index]))} for index in (1, 7))
    with pytest.raises(scull.Error, match="index 7"):
        context.run(bad)
    context.set_stream(stream := device.stream())
    for look in (lambda y: y.numpy(), lambda _: context.synchronize(), lambda _: context.run(good)):
        y = context.run(bad)["y"]
        stream.synchronize()
        with pytest.raises(scull.Error, match="index 7"):
            look(y)
        assert_array_equal(context.run(good)["y"].numpy(), weights[1:2])


def test_contexts_hold_one_copy_of_the_weights_and_give_the_serial_results(layers, device):
    empty = device.memory().used
    model = scull.Model(layers, "gpu", flags=DETERMINISTIC)
    weights = device.memory().used - empty
    inputs = np.random.default_rng(2).standard_normal((8, 2, 64), np.float32)
    contexts = [model.context() for _ in inputs]

    def work(context, x):
        return [context.run({"x": x})["y"] for _ in range(4)]

    results = list(ThreadPoolExecutor(8).map(work, contexts, inputs))
    assert device.memory().used - empty < 1.5 * weights
    for x, ys in zip(inputs, results, strict=True):
        assert_array_equal(ys, [model.run({"x": x})["y"]] * 4)


def test_over_the_limit_is_an_error_with_sizes_and_the_model_goes_on(wide, device):
    limit = device.memory().used // MIB + 64
    model = scull.Model(wide, "gpu", flags={"gpu_memory_limit_mb": limit})
    try:
        with pytest.raises(scull.Error, match=r"\d{9} bytes") as caught:
            model.run({"x": np.ones((100_000, 3), np.float32)})
        assert caught.value.kind == "memory"
        assert_allclose(model.run({"x": X})["y"], np.ones((2, 3)), rtol=1e-5)
        assert device.memory().available < device.memory().limit == limit * MIB
    finally:
        scull.Model(wide, "gpu", flags={"gpu_memory_limit_mb": 0})


def test_the_pool_starts_at_its_initial_size_and_shrinks(wide, device):
    device.shrink()
    config = Config(wide)
    config.enable_use_gpu(300)
    config.set_context_option("initial_arena_bytes", 200 * MIB)
    predictor = create_predictor(config)
    assert device.memory().reserved >= 300 * MIB > device.memory().used > 200 * MIB
    predictor.try_shrink_memory()
    assert device.memory().used < 20 * MIB
    del predictor
    gc.collect()
    device.shrink()
    assert device.memory().reserved < 20 * MIB


def test_shrinking_after_a_large_input_returns_the_memory(wide, device):
    model = scull.Model(wide, "gpu")
    for owner in (model, model.context()):
        owner.run({"x": np.ones((3_000, 3), np.float32)})
        before = device.memory()
        assert owner.shrink() >= 20 * MIB
        assert device.memory().reserved <= before.reserved - 20 * MIB
        assert device.memory().peak >= before.used
        assert_allclose(owner.run({"x": X})["y"], np.ones((2, 3)), rtol=1e-5)


@pytest.mark.parametrize("lends", [False, True], ids=["budget", "buffer"])
def test_fast_memory_changes_no_result(layers, device, lends):
    model = scull.Model(layers, "gpu", flags=DETERMINISTIC)
    x = np.random.default_rng(3).standard_normal((4, 64), np.float32)
    context, buffer = model.context(), device.zeros([12_288], "uint8")
    if lends:
        context.set_fast_memory(buffer)
    else:
        context.set_context_option("fast_memory_bytes", 12_288)
    for run in (context.run, context.tune, context.run):
        assert_array_equal(run({"x": x})["y"], model.run({"x": x})["y"])
    assert buffer.numpy().any() == lends


def test_switches_choose_the_arithmetic(make_model):
    x, w = np.random.default_rng(4).standard_normal((2, 64, 64), np.float32)
    path = make_model([("MatMul", "x w", "y")], {"x": (TensorProto.FLOAT, ["n", 64])}, ["y"], w=w)
    context = scull.Model(path, "gpu", flags=DETERMINISTIC).context()
    # Sums of 64 products of size 1: f32 keeps 24 bits of each factor, and TF32 keeps 11.
    for name, value, is_exact in [("tf32", 0, True), ("tf32", 1, False), ("tensor_cores", 0, True)]:
        context.set_context_option(name, value)
        error = np.abs(context.run({"x": x})["y"] - x.astype("f8") @ w).max()
        assert error < 1e-4 if is_exact else 1e-4 < error < 0.1


@pytest.mark.parametrize(
    ("precision", "flags", "is_exact"),
    [
        ("f32", {"cudnn_allow_tf32": True}, True),
        ("f32", {"cublas_allow_tf32": True}, False),
        ("tf32", {"cublas_allow_tf32": False}, True),
    ],
)
def test_flags_choose_the_arithmetic_of_products(make_model, precision, flags, is_exact):
    x, w = np.random.default_rng(4).standard_normal((2, 64, 64), np.float32)
    path = make_model([("MatMul", "x w", "y")], {"x": (TensorProto.FLOAT, [64, 64])}, ["y"], w=w)
    model = scull.Model(path, "gpu", precision, flags=DETERMINISTIC | flags)
    error = np.abs(model.run({"x": x})["y"] - x.astype("f8") @ w).max()
    assert error < 1e-4 if is_exact else 1e-4 < error < 0.1


def test_a_predictor_shares_gpu_tensors_and_changes_streams(product, weights, device):
    class Stream:
        def __init__(self):
            self.own = device.stream()
            self.cuda_stream = self.own.handle

    config, first, second = Config(product), Stream(), Stream()
    config.enable_use_gpu(0)
    config.set_exec_stream(first)
    predictor, x = create_predictor(config), Foreign(device.from_host(X))
    predictor.get_input_handle("x").share_external_data(x)
    for stream in (first, second):
        predictor.run()
        assert x.streams[-1] == stream.cuda_stream
        assert_array_equal(predictor.get_output_handle("p").copy_to_cpu(), X @ weights)
        predictor.set_exec_stream(second)
    assert scull.gpu.from_dlpack(predictor.get_output_handle("p")).memory == "device"
    assert_array_equal(predictor.clone(second).run([X])[1].numpy(), X @ weights)
    lent = weakref.ref(second)
    del second, stream
    assert lent()


def test_one_predictors_output_is_anothers_input(make_model, device):
    config = Config(make_model([("Neg", "x", "y")], {"x": (TensorProto.FLOAT, ["n", 3])}, ["y"]))
    config.enable_use_gpu(0)
    first, second = create_predictor(config), create_predictor(config)
    first.get_input_handle("x").share_external_data(device.from_host(X))
    first.run()
    second.get_input_handle("x").share_external_data(first.get_output_handle("y"))
    second.run()
    assert_array_equal(second.get_output_handle("y").copy_to_cpu(), X)


def test_xpu_settings_reach_the_gpu(layers, device):
    config, buffer = Config(layers), device.zeros([MIB], "uint8")
    with pytest.warns(RuntimeWarning, match="no Kunlun backend"):
        config.enable_xpu()
    predictors, used = [], [device.memory().used]
    for size in (3 * MIB, 7 * MIB):
        config.set_xpu_config(XpuConfig(l3_ptr=buffer, l3_size=MIB, context_gm_size=size))
        predictors.append(create_predictor(config))
        predictors[-1].run([np.ones((2, 64), np.float32)])
        used.append(device.memory().used)
    assert buffer.numpy().any()
    assert np.diff(used, 2) == pytest.approx([4 * MIB], abs=MIB / 2)


def test_selected_gpus_exclude_the_others(product):
    with pytest.raises(scull.Error, match="GPU 0 is not among FLAGS_selected_gpus"):
        scull.Model(product, "gpu:0", flags={"selected_gpus": "1"})
    with pytest.raises(scull.Error, match="no GPU 99"):
        scull.Model(product, "gpu", flags={"selected_gpus": "99,0"})


@pytest.fixture
def negation(make_model):
    return make_model([("Neg", "x", "y")], {"x": (TensorProto.FLOAT, ["n"])}, ["y"])


def test_a_caller_may_keep_thousands_of_outputs_and_outlast_the_model(negation, device):
    model, x = scull.Model(negation, "gpu"), np.arange(20_000, dtype=np.float32)
    kept = [model.run({"x": x[: 9000 + index] + index})["y"] for index in range(2000)]
    assert 0 < device.memory().pinned <= 512 * MIB
    del kept[:1000]
    model.run({"x": kept[0]})
    model.shrink()
    del model
    assert device.memory().pinned == 0
    for index, y in enumerate(kept, 1000):
        assert_array_equal(y, -(x[: 9000 + index] + index))


def test_no_shape_after_the_largest_pins_more_memory(negation, device):
    predictors = [create_predictor(on_gpu(negation)) for _ in range(2)]
    random, levels = np.random.default_rng(0), set()
    for sizes in [(60_000, 250_000), *random.integers(1, (60_000, 250_000), (30, 2))]:
        for predictor, size in zip(predictors, sizes, strict=True):
            predictor.get_input_handle("x").copy_from_cpu(np.ones(size, np.float32))
            predictor.run()
        levels.add(device.memory().pinned)
    assert len(levels) == 1


def test_pinned_memory_is_reused_and_given_back(negation, device):
    model, predictor = scull.Model(negation, "gpu"), create_predictor(on_gpu(negation))
    random = np.random.default_rng(0)
    for size in random.integers(1, 3_000_000, 40):
        x = random.random(size, np.float32)
        predictor.get_input_handle("x").copy_from_cpu(model.run({"x": x})["y"])
        predictor.run()
        assert_array_equal(predictor.get_output_handle("y").copy_to_cpu(), x)
    assert device.memory().pinned <= 128 * MIB
    del predictor
    model.shrink()
    assert device.memory().pinned == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_an_output_and_the_parent_goes_on(negation):
    model, x = scull.Model(negation, "gpu"), np.arange(300_000, dtype=np.float32)
    y, (waiting, done) = model.run({"x": x})["y"], os.pipe()
    if (child := os.fork()) == 0:
        os.close(done)
        os.read(waiting, 1)
        os._exit(not np.array_equal(y, -x))
    try:
        y += 1
        assert_array_equal(model.run({"x": y})["y"], x - 1)
        del y
        for shift in range(3):
            assert_array_equal(model.run({"x": x + shift})["y"], -x - shift)
    finally:
        os.close(done)
        os.close(waiting)
    assert os.waitpid(child, 0)[1] == 0


def on_gpu(path):
    config = Config(path)
    config.enable_use_gpu(0)
    return config
