"""`scull.inference` on its own. test_against_paddle.py compares it with the real one."""

import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

import scull
from scull import _native, inference
from scull.inference import Config, PrecisionType, XpuConfig, create_predictor

X = np.array([[1, 0, -1], [2, 1, 0.5]], np.float32)
PICTURES = np.random.default_rng(0).standard_normal((2, 3, 48, 192), np.float32)


@pytest.fixture(autouse=True)
def _fresh_flags():
    yield
    _native.clear_flags()


def predict(predictor, x):
    predictor.get_input_handle("x").copy_from_cpu(x)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[-1]).copy_to_cpu()


def settings(config):
    return dict(line.split(": ") for line in config.summary().splitlines())


def test_every_way_to_name_a_model(classifier):
    graph, params = classifier / "inference.pdmodel", classifier / "inference.pdiparams"
    by_setters, in_memory = Config(), Config()
    by_setters.set_prog_file(str(graph))
    by_setters.set_params_file(str(params))
    buffers = graph.read_bytes(), params.read_bytes()
    in_memory.set_model_buffer(buffers[0] + b"spare", len(buffers[0]), buffers[1], len(buffers[1]))
    assert in_memory.model_from_memory()
    (expected,) = scull.Model(classifier, threads=1).run({"x": PICTURES}).values()
    for config in (
        Config(str(graph), str(params)),
        Config(str(classifier)),
        Config(str(classifier), "inference"),
        Config(str(classifier), ""),
        Config(by_setters),
        pickle.loads(pickle.dumps(in_memory)),
    ):
        assert_array_equal(predict(create_predictor(config), PICTURES), expected)


def test_a_copy_of_a_config_is_independent():
    first = Config("a")
    second = Config(first)
    with pytest.warns(RuntimeWarning, match="no Kunlun backend"):
        second.enable_xpu()
    second.set_xpu_device_id(3)
    assert (first.use_xpu(), first.xpu_device_id(), second.model_dir()) == (False, 0, "a")


def test_requests_for_engines_select_the_gpu():
    config = Config("a")
    assert settings(config) == {"model": "a", "device": "cpu", "precision": "f32", "threads": "1"}
    config.enable_use_gpu(100, 2, PrecisionType.Bfloat16)
    assert settings(config).items() >= {"device": "gpu:2", "precision": "bf16"}.items()
    config.enable_tensorrt_engine(precision_mode=Config.Precision.Half)
    assert settings(config).items() >= {"device": "gpu:2", "precision": "f16"}.items()
    config.disable_gpu()
    assert settings(config).items() >= {"device": "cpu", "precision": "f32"}.items()

    xpu = XpuConfig()
    xpu.device_id, xpu.fc_autotune_file, xpu.conv_autotune_level = 1, "fc.json", 2
    xpu.l3_size, xpu.l3_autotune_size, xpu.context_gm_size = 4096, 1, 512
    with pytest.warns(RuntimeWarning, match="no Kunlun backend"):
        config.enable_xpu()
    config.set_xpu_config(xpu)
    expected = {"FLAGS_matmul_autotune_file": "fc.json", "FLAGS_conv_autotune_level": "2"}
    expected |= {"fast_memory_bytes": "4096", "initial_arena_bytes": "512"}
    assert settings(config).items() >= {"device": "gpu:1", **expected}.items()
    config.set_xpu_device_id(99)
    with pytest.raises(scull.Error, match="no Kunlun backend"):
        create_predictor(config)


def test_a_stream_has_no_effect_on_the_cpu(product, weights):
    config = Config(product)
    config.set_exec_stream(7)
    predictor = create_predictor(config).clone(8)
    predictor.set_exec_stream(9)
    assert_array_equal(predict(predictor, X), X @ weights)


def test_the_summary_shows_what_will_hold():
    config = Config("a")
    config.set_cpu_math_library_num_threads(0)
    config.enable_onednn_bfloat16()
    config.enable_openvino_engine()
    assert settings(config).items() >= {"precision": "bf16", "threads": "1"}.items()
    config.enable_use_gpu(0.5 * 1024)
    assert settings(config)["FLAGS_initial_gpu_memory_in_mb"] == "512"


def test_a_missing_gpu_is_an_error_and_not_the_cpu(product):
    config = Config(product)
    config.enable_use_gpu(100, 99)
    with pytest.raises(scull.Error) as caught:
        create_predictor(config)
    assert caught.value.kind == "device"


@pytest.mark.parametrize(
    "call",
    [
        lambda config: config.enable_custom_device("npu"),
        lambda config: config.enable_low_precision_io(),
        lambda config: config.set_xpu_config(XpuConfig(context=1)),
        lambda config: inference.convert_to_mixed_precision("a", "b", "c", "d"),
        lambda config: (
            config.enable_use_gpu(100, 0, PrecisionType.Half),
            config.exp_disable_mixed_precision_ops({"feed", "softmax"}),
            create_predictor(config),
        ),
    ],
)
def test_refusals_give_a_reason(call):
    with pytest.raises(scull.Error, match=r"is not supported: \w+ ") as caught:
        call(Config("a"))
    assert caught.value.kind == "unsupported"


def test_asking_for_int8_on_the_cpu_changes_nothing(product, weights):
    config = Config(product)
    config.enable_mkldnn_int8()
    assert config.onednn_int8_enabled()
    assert_array_equal(predict(create_predictor(config), X), X @ weights)


def test_bf16_runs_or_says_that_it_does_not(product, weights):
    config = Config(product)
    config.enable_mkldnn_bfloat16()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        predictor = create_predictor(config)
    if warned:
        assert "running in f32" in str(warned[0].message)
        with pytest.raises(scull.Error, match="bf16"):
            scull.Model(product, precision="bf16")
    else:
        scull.Model(product, precision="bf16")
    # These small numbers are exact in bf16.
    assert_allclose(predict(predictor, X), X @ weights)


def test_copies_are_copies_and_shared_data_is_shared(product, weights):
    predictor = create_predictor(Config(product))
    x, p, data = predictor.get_input_handle("x"), predictor.get_output_handle("p"), X.copy()
    x.copy_from_cpu(data)
    data += 1
    predictor.run()
    p.copy_to_cpu()[:] = 0
    assert_array_equal(p.copy_to_cpu(), X @ weights)
    x.share_external_data(data)
    data += 1
    predictor.run()
    assert_array_equal(p.copy_to_cpu(), (X + 2) @ weights)


@pytest.mark.parametrize("order", "CF")
def test_large_copies_stay_the_callers_own(product, weights, order):
    predictor = create_predictor(Config(product))
    inputs = [np.tile(n * X, (4000 * n, 1)).copy(order) for n in (3, 1, 2, 3)]
    for x, p in zip(inputs, [predict(predictor, x) for x in inputs], strict=True):
        assert_array_equal(p, x @ weights, strict=True)
    handle = predictor.get_input_handle("x")
    handle.copy_from_cpu(np.from_dlpack(handle)[::-1])
    assert_array_equal(handle.copy_to_cpu(), inputs[-1][::-1])


def test_a_failed_run_leaves_no_outputs(product):
    predictor = create_predictor(Config(product))
    predict(predictor, X)
    with pytest.raises(scull.Error, match="must have shape"):
        predict(predictor, X[0])
    with pytest.raises(scull.Error, match="holds no data"):
        predictor.get_output_handle("p").copy_to_cpu()


def test_lod_stays_with_its_tensor(product, weights):
    predictor = create_predictor(Config(product))
    x = predictor.get_input_handle("x")
    x.set_lod([[0, 1, 2]])
    assert_array_equal(predict(predictor, X), X @ weights)
    assert (x.lod(), predictor.get_output_handle("p").lod()) == ([[0, 1, 2]], [])


def test_an_input_that_is_set_once_serves_later_runs(make_model):
    inputs = dict.fromkeys("xz", (TensorProto.FLOAT, [2, 3]))
    predictor = create_predictor(Config(make_model([("Sub", "x z", "y")], inputs, ["y"])))
    predictor.get_input_handle("z").copy_from_cpu(X)
    for factor in (2, 3):
        assert_array_equal(predict(predictor, factor * X), (factor - 1) * X)
    assert_array_equal(predictor.run([X, 3 * X])[0].numpy(), -2 * X)


def test_misuse_is_named(product):
    predictor = create_predictor(Config(product))
    x, p = predictor.get_input_handle("x"), predictor.get_output_handle("p")
    for call, message in [
        (lambda: create_predictor(Config()), "names no model"),
        (lambda: Config().enable_use_gpu(100, -1), "no GPU -1"),
        (lambda: predictor.get_input_handle("p"), "no input 'p': it has 'x'"),
        (p.copy_to_cpu, "call run first"),
        (lambda: p.copy_from_cpu(X), "is an output"),
        (lambda: x.reshape([-1, 3]), "cannot have the shape"),
        (lambda: (x.reshape([2, 3]), predictor.run()), "'x' is missing"),
        (lambda: predictor.run([X, X]), "takes 1 inputs, found 2"),
    ]:
        with pytest.raises(scull.Error, match=message):
            call()
    for call, message in [
        (lambda: create_predictor(product), "from a Config"),
        (lambda: predictor.run({"x": X}), "a list of arrays"),
        (lambda: predictor.run(X[None]), "a list of arrays"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match="size of 9"):
        Config().set_model_buffer(b"graph", 9, b"", 0)


def test_clones_have_their_own_tensors(product, weights):
    pool = inference.PredictorPool(Config(product), 2)
    predictors = [pool.retrieve(0), pool.retrieve(1), pool.retrieve(0).clone()]
    for index, predictor in enumerate(predictors):
        predict(predictor, index * X)
    for index, predictor in enumerate(predictors):
        assert_array_equal(predictor.get_output_handle("p").copy_to_cpu(), index * X @ weights)
    with pytest.raises(ValueError, match="none is 2"):
        pool.retrieve(2)


def test_hooks_see_the_inputs_and_outputs(product, weights):
    predictor, seen = create_predictor(Config(product)), []
    for register in (predictor.register_input_hook, predictor.register_output_hook):
        register(lambda op, name, tensor: seen.append((op, name, tensor.numpy().sum())))
    p = predict(predictor, X)
    assert seen == [("feed", "x", 3.5), ("fetch", "y", p.clip(0).sum()), ("fetch", "p", p.sum())]


def test_shrinking_frees_a_large_arena_and_keeps_a_small_one(wide):
    predictor = create_predictor(Config(wide))
    predict(predictor, np.ones((40_000, 3), np.float32))
    assert predictor.try_shrink_memory() > 128 << 20
    assert_array_equal(predict(predictor, X), np.ones((2, 3)))
    assert predictor.try_shrink_memory() == 0


def test_the_tf32_flags_are_off_until_set(monkeypatch):
    conv, matmul = "FLAGS_cudnn_allow_tf32", "FLAGS_cublas_allow_tf32"
    assert inference.get_flags([conv, matmul]) == {conv: False, matmul: False}
    monkeypatch.setenv(conv, "1")
    assert inference.get_flags([conv, matmul]) == {conv: True, matmul: False}
    inference.set_flags({conv: False, matmul: True})
    assert inference.get_flags([conv, matmul]) == {conv: False, matmul: True}


def test_flags_come_from_defaults_then_variables_then_calls(monkeypatch):
    limit, exact = "FLAGS_conv_workspace_size_limit", "FLAGS_cudnn_deterministic"
    assert inference.get_flags([limit, exact]) == {limit: 512, exact: False}
    monkeypatch.setenv(limit, "64")
    assert inference.get_flags(limit) == {limit: 64}
    given = {limit: -1, exact: True, "FLAGS_conv_autotune_file": "7", "FLAGS_use_mkldnn": True}
    inference.set_flags(given)
    assert inference.get_flags(list(given)) == given
    assert settings(Config("a"))[exact] == "True"
    for bad in ({limit: 1, exact: "maybe"}, {limit: 1, "FLAGS_nonsense": 1}, {"nonsense": 1}):
        with pytest.raises(ValueError, match=r"maybe|nonsense"):
            inference.set_flags(bad)
    assert inference.get_flags(limit) == {limit: -1}
