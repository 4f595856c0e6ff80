"""Scull inside a PyTorch process on a real GPU: on its stream, with no copy and no wait."""

import ctypes
import json
import time

import numpy as np
import pytest
from onnx import TensorProto

import scull

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# About a second of an H100's clock: far longer than the host takes to queue any test's work.
BUSY_CYCLES = 2_000_000_000


@pytest.fixture
def model(layers):
    return scull.Model(layers, "gpu", flags={"cudnn_deterministic": True})


def on_host(model, x):
    return torch.from_numpy(model.run({"x": x.cpu().numpy()})["y"])


def warm_up():
    """PyTorch may wait for the device when it first loads a kernel."""
    x = torch.ones(4, 64, device="cuda")
    _ = x * 2, x + 1, x.clone(), x.fill_(1)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()


@pytest.mark.parametrize("is_default", [False, True], ids=["own stream", "default stream"])
def test_runs_queue_behind_torchs_work_and_the_host_never_waits(model, is_default):
    stream = torch.cuda.default_stream() if is_default else torch.cuda.Stream()
    # The first run, new shapes that outgrow the arena, and a shape that comes to repeat.
    seeds = [torch.randn(rows, 64, device="cuda") for rows in [4, 40, 4000, 9, *[4] * 30]]
    context, results = model.context(), []
    context.set_stream(stream)
    warm_up()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
        for seed in seeds:
            results.append(torch.from_dlpack(context.run({"x": seed * 2})["y"]) + 1)
            assert not stream.query(), f"run {len(results)} waited"
        assert (torch.cuda.current_stream(), torch.cuda.current_device()) == (stream, 0)
    del context
    stream.synchronize()
    for seed, result in zip(seeds, results, strict=True):
        assert torch.equal(result.cpu(), on_host(model, seed * 2) + 1)


def test_nothing_is_copied_and_all_kernels_are_on_torchs_stream(model, tmp_path):
    stream, context, x = torch.cuda.Stream(), model.context(), torch.randn(4, 64, device="cuda")
    context.set_stream(stream)
    warm_up()
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile, torch.cuda.stream(stream):
        output = context.run({"x": x * 2})["y"]
        y = torch.from_dlpack(output)
        stream.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    work = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy")]
    assert len(work) > 4
    assert len({(event["cat"], event["args"]["stream"]) for event in work}) == 1
    y.fill_(3)
    torch.cuda.synchronize()
    assert (output.numpy() == 3).all()


def test_streams_that_differ_are_ordered_and_no_memory_is_reused_early(model):
    producer, first, second, consumer = (torch.cuda.Stream() for _ in range(4))
    context, seeds, results = model.context(), torch.randn(6, 4, 64, device="cuda"), []
    warm_up()
    for index, seed in enumerate(seeds):
        context.set_stream(first if index % 2 else second)
        with torch.cuda.stream(producer):
            torch.cuda._sleep(BUSY_CYCLES // 100)
            output = context.run({"x": seed * 2})["y"]
            # This would take the input's memory, were it free.
            torch.empty_like(seed).fill_(7)
        with torch.cuda.stream(consumer):
            y = torch.from_dlpack(output)
            torch.cuda._sleep(BUSY_CYCLES // 20)
            results.append(y.clone())
        del y, output
    torch.cuda.synchronize()
    for seed, result in zip(seeds, results, strict=True):
        assert torch.equal(result.cpu(), on_host(model, seed * 2))


def test_awkward_tensors_work_or_are_named(model):
    unaligned = torch.randn(4 * 64 + 1, device="cuda")[1:].view(4, 64)
    assert torch.equal(
        torch.from_dlpack(model.run({"x": unaligned})["y"]).cpu(), on_host(model, unaligned)
    )
    for x, message in [
        (torch.ones(64, 4, device="cuda").T, "not contiguous"),
        (torch.ones(4, 64, device="cuda", dtype=torch.bfloat16), "must be f32, found bf16"),
        (torch.ones(4, 64, device="cuda", requires_grad=True), "gradient"),
    ]:
        with pytest.raises(scull.Error, match=message):
            model.run({"x": x})


def test_a_stream_under_capture_is_refused(model):
    context, stream, x = model.context(), torch.cuda.Stream(), torch.ones(4, 64, device="cuda")
    context.set_stream(stream)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        with pytest.raises(scull.Error, match="being captured"):
            context.run({"x": x})
        x += 1


def test_a_shape_that_repeats_for_long_starts_nothing_that_makes_a_run_wait(layers):
    model, stream = scull.Model(layers, "gpu"), torch.cuda.Stream()
    context, x, longest = model.context(), torch.randn(4, 64, device="cuda"), 0.0
    context.set_stream(stream)
    warm_up()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2 * BUSY_CYCLES)
        for _ in range(60):
            start = time.monotonic()
            output = context.run({"x": x})["y"]
            longest = max(longest, time.monotonic() - start)
            time.sleep(0.02)
        assert not stream.query(), f"a run took {longest} s"
    # Sums of up to 512 terms in f32, in an order that tuning may change.
    torch.testing.assert_close(
        torch.from_dlpack(output).cpu(), on_host(model, x), atol=1e-4, rtol=0
    )


def library_handle(library, create):
    loaded, handle = ctypes.CDLL(library), ctypes.c_void_p()
    assert getattr(loaded, create)(ctypes.byref(handle)) == 0
    return loaded, handle


def test_borrowed_handles_are_used_and_left_as_they_were(make_model):
    w = np.random.default_rng(0).standard_normal((64, 64, 3, 3), np.float32) / 24
    nodes = [("Conv", "x w", "c"), ("Flatten", "c", "f"), ("MatMul", "f m", "y")]
    m = np.eye(64 * 4, dtype=np.float32)
    path = make_model(nodes, {"x": (TensorProto.FLOAT, ["n", 64, 4, 4])}, ["y"], w=w, m=m)
    x = torch.randn(8, 64, 4, 4, device="cuda")
    expected = torch.conv2d(x.cpu(), torch.from_numpy(w)).flatten(1)
    torch.conv2d(x, torch.from_numpy(w).cuda()).flatten(1) @ torch.from_numpy(m).cuda()
    cudnn, dnn = library_handle("libcudnn.so.9", "cudnnCreate")
    marker, found = torch.cuda.Stream(), ctypes.c_void_p()
    cudnn.cudnnSetStream(dnn, ctypes.c_void_p(marker.cuda_stream))

    context = scull.Model(path, "gpu", flags={"cudnn_exhaustive_search": True}).context()
    context.set_handle("blas", torch.cuda.current_blas_handle())
    context.set_handle("dnn", dnn.value)
    # Sums of 576 terms in f32, perhaps by Winograd's method.
    torch.testing.assert_close(
        torch.from_dlpack(context.run({"x": x})["y"]).cpu(), expected, atol=1e-3, rtol=0
    )
    del context
    assert cudnn.cudnnGetStream(dnn, ctypes.byref(found)) == 0
    assert found.value == marker.cuda_stream
    assert cudnn.cudnnDestroy(dnn) == 0
    assert (torch.ones(2, 2, device="cuda") @ torch.ones(2, 2, device="cuda")).sum() == 8


def inverse_model(order):
    """Paddle's JSON format, since ONNX has no such operator."""
    matrix = {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, [order, order], "NCHW", [], 0]}
    values = {"col": ("0.a_i32", 0), "shape": ("1.a_intarray", [order, order])}
    values |= {"dtype": ("1.a_dtype", "float32")}
    ops = []
    for index, (kind, name) in enumerate([("data", "x"), ("inverse", None), ("fetch", "y")]):
        given = values | {"name": ("0.a_str", name)} if name else {}
        attributes = [
            {"N": key, "AT": {"#": tag, "D": value}} for key, (tag, value) in given.items()
        ]
        reads, writes = [{"%": index}] if index else [], [{"%": index + 1, "TT": matrix}]
        ops.append({"#": f"1.{kind}", "A": attributes, "I": reads, "O": writes})
    region = {"#": "region_0", "blocks": [{"#": "block_0", "args": [], "ops": ops}]}
    graph = {"base_code": {"magic": "pir", "version": 4}, "program": {"regions": [region]}}
    return json.dumps(graph).encode()


def test_a_borrowed_solver_inverts_on_torchs_stream():
    matrices = torch.eye(90, device="cuda") + torch.randn(12, 90, 90, device="cuda") / 40
    expected = torch.linalg.inv(matrices)
    cusolver, solver = library_handle("libcusolver.so.12", "cusolverDnCreate")
    cusparse, sparse = library_handle("libcusparse.so.12", "cusparseCreate")
    context, found = scull.Model(inverse_model(90), "gpu").context(), ctypes.c_void_p(1)
    context.set_handle("solver", solver.value)
    context.set_handle("sparse", sparse.value)
    context.set_stream(torch.cuda.Stream())
    inverses = [torch.from_dlpack(context.run({"x": matrix})["y"]) for matrix in matrices]
    # These are close to the identity, so PyTorch's f32 loses little.
    torch.testing.assert_close(torch.stack(inverses), expected, atol=1e-5, rtol=0)
    with pytest.raises(scull.Error, match="singular"):
        context.run({"x": torch.zeros(90, 90, device="cuda")})["y"].numpy()
    del context
    assert (cusolver.cusolverDnGetStream(solver, ctypes.byref(found)), found.value) == (0, None)
    assert (cusolver.cusolverDnDestroy(solver), cusparse.cusparseDestroy(sparse)) == (0, 0)


def test_submitted_runs_follow_torchs_work_and_fill_its_tensors(model):
    seeds = [torch.randn(40, 64, device="cuda") for _ in range(12)]
    warm_up()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES // 4)
        outs = [torch.empty_like(seed).fill_(1) for seed in seeds]
        pairs = zip(seeds, outs, strict=True)
        pending = [model.submit({"x": seed * 2}, out={"y": out}) for seed, out in pairs]
        assert not pending[0].done()
    for seed, out, run in zip(seeds, outs, pending, strict=True):
        assert run.result()["y"] is out
        assert torch.equal(out.cpu(), on_host(model, seed * 2))
    host = torch.empty(40, 64)
    model.run({"x": seeds[0] * 2}, out={"y": host})
    assert torch.equal(host, outs[0].cpu())


def test_an_output_on_its_way_to_pinned_memory_lends_its_block_to_nobody(product, weights):
    model, stream = scull.Model(product, "gpu"), torch.cuda.Stream()
    context, x = model.context(), np.ones((64, 3), np.float32)
    context.set_stream(stream)
    given, out = model.gpu.from_host(x), model.gpu.zeros((64, 4), memory="pinned")
    sevens = np.full((64, 4), 7, np.float32)
    warm_up()
    context.run({"x": given}, out={"p": out})["y"].numpy()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES // 2)
    outputs = context.run({"x": given}, out={"p": out})
    bystanders = [model.gpu.from_host(sevens) for _ in range(8)]
    np.testing.assert_array_equal(outputs["p"].numpy(), x @ weights)
    for bystander in bystanders:
        np.testing.assert_array_equal(bystander.numpy(), sevens)
