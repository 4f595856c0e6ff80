"""Batching, new versions, and clients that are many, slow, gone or wrong."""

import http.client
import json
import random
import shutil
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tools.harness.serving import binary_request, posting

# Each id picks a number, which a long chain of exact products leaves as it is.
CHAIN = " ".join(f"h{index + 1} = MatMul(h{index}, eye)" for index in range(40))
LOOKUP = f"""(int64[n,l] ids) => (float[n,l] y)
    <float[4] table = {{10, 11, 12, 13}}, int64[1] last = {{2}},
    int64[3] wide = {{1, 1, 512}}, int64[2] size = {{512, 512}}> {{
    zeros = ConstantOfShape(size) eye = EyeLike(zeros) picked = Gather(table, ids)
    column = Unsqueeze(picked, last) h0 = Expand(column, wide) {CHAIN}
    y = ReduceMax<keepdims = 0>(h40, last) }}"""


def sent(server, request):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    connection.sendall(request)
    return connection


def answer(connection):
    """The status, and the floats of a binary answer or else the text."""
    with connection, http.client.HTTPResponse(connection) as reply:
        reply.begin()
        body, start = reply.read(), reply.getheader("Inference-Header-Content-Length")
        return reply.status, np.frombuffer(
            body[int(start) :], np.float32
        ) if start else body.decode()


def slow_request(trips, value=0):
    return binary_request(
        "slow", {"x": np.full((64, 300), value, np.float32), "trips": np.array([trips])}
    )


def test_like_requests_are_joined_and_a_bad_one_fails_alone(start, save, options):
    server = start(f"--model=m={save('m.onnx', LOOKUP)}", *options)
    generator = np.random.default_rng(0)
    for is_spoilt in (False, True):
        batches = [generator.integers(0, 4, (1 + index % 3, 8 + index % 2)) for index in range(120)]
        batches[77][0, 0] += 99 * is_spoilt
        connections = [sent(server, binary_request("m", {"ids": ids})) for ids in batches]
        for ids, (status, y) in zip(batches, map(answer, connections), strict=True):
            assert status == (400 if ids.max() > 3 else 200)
            assert status == 400 or y.tolist() == (10 + ids.ravel()).tolist()
        assert (
            is_spoilt
            or server.metric("run_requests_count") < server.metric("run_requests_sum") == 120
        )


# A mask as transformers reads it, and a -1 beside a size that comes from a broadcast.
MASKED = """(float[n,s,8] x, float[n,s] mask) => (float[n,s,h,4] y)
    <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1},
     int64[1] last = {-1}, int64[2] heads = {-1, 4}> {
    sizes = Shape<end = 2>(x) n = Gather(sizes, zero) s = Gather(sizes, one)
    items = Range(zero, n, one) column = Unsqueeze(items, second) rows = Expand(column, sizes)
    keys = Range(zero, s, one) line = Unsqueeze(keys, first) columns = Expand(line, sizes)
    a = Unsqueeze(rows, last) b = Unsqueeze(columns, last) places = Concat<axis = -1>(a, b)
    seen = GatherND(mask, places) wide = Unsqueeze(seen, last) all = Unsqueeze(mask, last)
    half = Mul(x, wide) kept = Add(half, all)
    target = Concat<axis = 0>(sizes, heads) y = Reshape<allowzero = 1>(kept, target) }"""


def test_a_mask_that_is_indexed_by_item_lets_requests_join(start, save):
    server = start(f"--model=m={save('m.onnx', MASKED)}")
    assert json.loads(server.call("/v2/models/m/config")[1])["max_batch_size"] > 1
    x, mask = np.arange(48, dtype="f").reshape(2, 3, 8), np.arange(6, dtype="f").reshape(2, 3)
    status, y = answer(sent(server, binary_request("m", {"x": x, "mask": mask})))
    assert (status, y.tolist()) == (200, ((x + 1) * mask[..., None]).ravel().tolist())


def test_requests_that_would_affect_each_other_are_not_joined(start, save):
    mixing = LOOKUP.replace("y = ReduceMax", "z = ReduceMax").removesuffix("}")
    mixing += "top = ReduceMax(z) y = Sub(z, top) }"
    server = start(f"--model=m={save('m.onnx', mixing)}")
    requests = [binary_request("m", {"ids": np.full((1, 8), index % 4)}) for index in range(60)]
    assert not any(y.any() for _, y in map(answer, [sent(server, own) for own in requests]))
    assert server.metric("run_requests_count") == 60


def test_a_new_version_takes_over_and_a_broken_one_does_not(start, save, eventually, tmp_path):
    adding = "(float[n] x) => (float[n] y) <float k = {{{}}}> {{ y = Add(x, k) }}".format
    save("models/m/1/model.onnx", adding(1))
    alone = save("alone.onnx", adding(1))
    server = start(f"--repository={tmp_path}/models", f"--model=alone={alone}", "--poll=0.05")
    seen, done = {"m": [], "alone": []}, threading.Event()

    def ask(name):
        status, y = answer(sent(server, binary_request(name, {"x": np.zeros(1, np.float32)})))
        return int(y[0]) if status == 200 else status

    def keep_asking():
        while not done.is_set():
            for name, answers in seen.items():
                answers.append(ask(name))

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(keep_asking)
        try:
            eventually(lambda: seen["alone"])
            whole = save("models/m/2/model.onnx", adding(2)).read_bytes()
            eventually(lambda: 2 in seen["m"])
            save("models/m/3/model.onnx").write_bytes(whole[:40])
            alone.write_bytes(whole[:40])
            eventually(lambda: "version 3 of 'm'" in server.log() and "of 'alone'" in server.log())
            assert (ask("m"), ask("alone")) == (2, 1)
            save("models/m/3/model.onnx", adding(3))
            save("alone.onnx", adding(4))
            save("models/late/1/model.onnx", adding(5))
            eventually(lambda: (seen["m"][-1], seen["alone"][-1], ask("late")) == (3, 4, 5))
        finally:
            done.set()
        asking.result()
    assert [[*dict.fromkeys(own)] for own in seen.values()] == [[1, 2, 3], [1, 4]]
    shutil.rmtree(tmp_path / "models/late")
    eventually(lambda: ask("late") == 404)


def test_a_full_queue_refuses_and_work_for_gone_clients_is_dropped(start, save, eventually):
    server = start(f"--model=slow={save('slow.onnx')}", "--max-queue=2")
    held = [sent(server, slow_request(999_999))]
    eventually(lambda: server.metric("queue_seconds_count") == 1)
    held += [sent(server, slow_request(999_999)) for _ in range(2)]
    eventually(lambda: server.metric("queued") == 2)
    status, text = answer(sent(server, slow_request(1)))
    assert (status, "2 requests are waiting" in text) == (503, True)
    assert server.call("/v2/health/ready")[0] == 200
    for connection in reversed(held):
        connection.close()
    eventually(lambda: server.metric("abandoned") == 3)
    assert set(answer(sent(server, slow_request(1, 4)))[1]) == {5}


def test_limits_on_size_and_slowness(start, save, eventually):
    limits = ["--max-body=1", "--max-held=2", "--timeout=2", "--max-connections=8"]
    server, path = start(f"--model=slow={save('slow.onnx')}", *limits), "/v2/models/slow/infer"
    assert answer(sent(server, posting(path, b"", Content_Length=2**40)))[0] == 413
    assert answer(sent(server, posting(path, bytes(20 << 20))))[0] == 413
    chunk = b"100000\r\n" + bytes(1 << 20) + b"\r\n"
    chunked = posting(path, chunk * 2, Transfer_Encoding="chunked").replace(
        b"Content-Length", b"Other"
    )
    assert answer(sent(server, chunked))[0] == 413
    stalled = [sent(server, posting(path, bytes(1 << 20))[:-1]) for _ in range(3)]
    assert sorted(answer(own)[0] for own in stalled) in ([408, 408, 503], [408, 503, 503])
    silent = [sent(server, b"GET /v2 HT") for _ in range(12)]
    for connection in silent:
        with connection, pytest.raises((ConnectionError, http.client.HTTPException)):
            answer(connection)
    assert server.metric("dropped_connections") >= 4
    with socket.create_connection(("127.0.0.1", server.grpc_port), timeout=60) as mute:
        while mute.recv(1024):
            pass
    eventually(lambda: server.metric("held_bytes") == 0)


def test_sigterm_finishes_what_was_accepted(start, save, eventually):
    server = start(f"--model=slow={save('slow.onnx')}")
    idle = sent(server, b"")
    accepted = [sent(server, slow_request(3000, index)) for index in range(4)]
    eventually(lambda: server.metric("queued") + server.metric("queue_seconds_count") == 4)
    server.process.terminate()
    assert [set(answer(own)[1]) for own in accepted] == [{1}, {2}, {3}, {4}]
    assert server.process.wait(20) == 0
    idle.close()


def test_under_a_flood_each_gets_its_own_answer_or_a_refusal(start, save):
    server = start(f"--model=m={save('m.onnx', LOOKUP)}", "--max-queue=4", "--max-body=1")

    def one(seed):
        ids = np.random.default_rng(seed).integers(0, 4, (1, 30))
        request, kind = binary_request("m", {"ids": ids}), random.Random(seed).randrange(10)
        if kind == 0:
            return sent(server, request[:-9]).close()
        spoilt = {
            1: request.replace(b"INT64", b"INT32"),
            2: posting("/v2/models/m/infer", bytes(2 << 20)),
        }
        status, y = answer(sent(server, spoilt.get(kind, request)))
        assert status in {1: [400], 2: [413]}.get(kind, [200, 503]), y
        assert status != 200 or y.tolist() == (10 + ids[0]).tolist()
        assert status == 200 or json.loads(y)["error"]
        return status

    with ThreadPoolExecutor(40) as pool:
        statuses, sizes = Counter(), []
        for wave in range(4):
            statuses.update(pool.map(one, range(600 * wave, 600 * (wave + 1))))
            sizes.append(server.resident_mib())
    assert min(statuses[status] for status in (200, 400, 413, 503)) > 0
    assert sizes[-1] < sizes[1] + 16, sizes
