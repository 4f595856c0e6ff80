"""Threads that share a model or a predictor, or pass one between them."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import scull
from scull import inference

THREADS = 16


def on_all_threads(work):
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))


def handles(path):
    predictor = inference.create_predictor(inference.Config(path))
    return predictor, predictor.get_input_handle("x"), predictor.get_output_handle("p")


def rows(number):
    return np.full((1 + number % 3, 3), number, np.float32)


@pytest.mark.parametrize("interface", ["model", "predictor"])
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_16_threads_get_the_serial_bits(needed, request, monkeypatch, interface, device):
    folder = needed("ppocrv4-rec")
    config = inference.Config(folder)
    config.set_cpu_math_library_num_threads(2)
    if device == "gpu":
        request.getfixturevalue("gpu")
        monkeypatch.setenv("FLAGS_cudnn_deterministic", "1")
        config.enable_use_gpu(100)
    if interface == "model":
        model = scull.Model(folder, device, threads=2)

        def run(x):
            return model.run({"x": x})[model.outputs[0].name]
    else:
        predictor = inference.create_predictor(config)
        x_handle = predictor.get_input_handle("x")
        y_handle = predictor.get_output_handle(predictor.get_output_names()[0])

        def run(x):
            x_handle.copy_from_cpu(x)
            predictor.run()
            return y_handle.copy_to_cpu()

    random = np.random.default_rng(1)
    shapes = [(1 + index % 2, 3, 48, 40 + 8 * index) for index in range(THREADS)]
    inputs = [random.standard_normal(shape, np.float32) for shape in shapes]
    serial = [run(x) for x in inputs]
    start = threading.Barrier(THREADS, timeout=60)

    def work(thread):
        start.wait()
        for step in range(3):
            index = (thread + 5 * step) % THREADS
            assert_array_equal(run(inputs[index]), serial[index], strict=True)

    on_all_threads(work)


def test_a_run_releases_the_gil(classifier):
    model, x = scull.Model(classifier, threads=1), np.zeros((64, 3, 48, 192), np.float32)
    model.run({"x": x})
    events = []
    worker = threading.Thread(target=lambda: events.append(model.run({"x": x})))
    interval = sys.getswitchinterval()
    # With no forced switches, `start` returns before the run ends only if the run lets go.
    sys.setswitchinterval(1000)
    try:
        worker.start()
        events.append("main")
    finally:
        sys.setswitchinterval(interval)
    worker.join()
    assert events[0] == "main"


def test_threads_in_lockstep_keep_their_own_tensors(product, weights):
    predictor, x, p = handles(product)
    step = threading.Barrier(THREADS, timeout=60)

    def work(thread):
        x.reshape(rows(thread).shape)
        step.wait()
        x.copy_from_cpu(rows(thread))
        for _ in range(2):
            step.wait()
            predictor.run()
            step.wait()
            for _ in range(2):
                assert_array_equal(p.copy_to_cpu(), rows(thread) @ weights)
                assert p.shape() == [len(rows(thread)), 4]

    on_all_threads(work)


def test_threads_that_switch_all_the_time_keep_their_own_tensors(product, weights):
    predictor, x, p = handles(product)

    def work(thread):
        for number in range(thread * 300, (thread + 1) * 300):
            x.copy_from_cpu(rows(number))
            predictor.run()
            assert np.array_equal(p.copy_to_cpu(), rows(number) @ weights)
            predictor.try_shrink_memory()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        on_all_threads(work)
    finally:
        sys.setswitchinterval(interval)


def test_any_thread_may_do_any_step_of_a_serial_program(product, weights):
    predictor, x, p = handles(product)
    threads = [ThreadPoolExecutor(1) for _ in range(3)]
    for number, chosen in enumerate(np.random.default_rng(2).integers(3, size=(200, 4))):
        shaper, filler, runner, reader = (threads[index] for index in chosen)
        shaper.submit(x.reshape, rows(number).shape).result()
        filler.submit(x.copy_from_cpu, rows(number)).result()
        runner.submit(predictor.run).result()
        assert_array_equal(reader.submit(p.copy_to_cpu).result(), rows(number) @ weights)
    for thread in threads:
        thread.shutdown()


def test_a_thread_reads_what_it_handed_over_and_not_its_own_warm_up(product, weights):
    predictor, x, p = handles(product)
    x.copy_from_cpu(rows(1))
    predictor.run()
    x.copy_from_cpu(rows(2))
    with ThreadPoolExecutor(1) as worker:
        worker.submit(predictor.run).result()
    assert_array_equal(p.copy_to_cpu(), rows(2) @ weights)


def test_an_input_outlives_the_thread_that_set_it(product, weights):
    predictor, x, p = handles(product)
    with ThreadPoolExecutor(1) as worker:
        worker.submit(x.copy_from_cpu, rows(4)).result()
    predictor.run()
    assert_array_equal(p.copy_to_cpu(), rows(4) @ weights)
