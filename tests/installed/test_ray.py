"""The Ray examples, each on a local cluster of its own."""

import http.client
import io
import json
import signal
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tools.harness.cache import REPOSITORY
from tools.harness.clients import plain_variables
from tools.harness.printed import page_of

EXAMPLES = REPOSITORY / "examples" / "ray"
# The batch size changes the order of sums, and these are probabilities.
TOLERANCE = 1e-5


@pytest.fixture
def private(tmp_path):
    """Variables that keep Ray to itself, on the loopback address."""
    # Without this file Ray asks the clouds' metadata services where it is, statistics or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    # A socket's path is limited to 107 bytes, which pytest's folders would pass.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield {
            "HOME": str(tmp_path),
            # Each of Ray's many processes would otherwise compile its sources again.
            "PYTHONDONTWRITEBYTECODE": "",
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # A busy machine takes longer than Ray's 5 s to start a process.
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
        }


@pytest.fixture
def expect(scull, classifier, tmp_path):
    """The classifier's results from the command."""

    def results(items):
        np.save(tmp_path / "items.npy", items)
        arguments = ["--input", f"x={tmp_path}/items.npy"]
        return scull.run(classifier, arguments, tmp_path / "expected")[0]

    return results


def pictures(count, width):
    return np.random.default_rng(width).standard_normal((count, 3, 48, width), np.float32)


def test_batch_inference_keeps_the_order(client_python, run, private, expect, classifier, tmp_path):
    expected = expect(pictures(37, 192))
    files = [classifier, "items.npy", "results.npy"]
    run(client_python, EXAMPLES / "batch.py", *files, "--workers=2", "--batch-size=8", **private)
    results = np.load(tmp_path / "results.npy")
    np.testing.assert_allclose(results, expected, rtol=0, atol=TOLERANCE, strict=True)


def test_ocr_reads_a_folder_in_order_past_a_bad_file(client_python, private, needed, tmp_path):
    words = ["Harbour", "Copper", "Timber", "Station", "Morning"]
    (tmp_path / "pages").mkdir()
    for index, word in enumerate(words):
        page_of([word]).save(tmp_path / f"pages/{index}.png")
    (tmp_path / "pages/2b.png").write_text("no picture")
    command = [client_python, EXAMPLES / "ocr.py", "pages", "pages.jsonl", "--workers=2"]
    command += [f"--{kind}={needed(f'ppocrv6-{kind}-onnx')}" for kind in ("det", "rec")]
    variables = plain_variables() | private
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, check=False)
    assert (done.returncode, b"2b.png: it is no JPEG" in done.stderr) == (1, True), done.stderr
    records = map(json.loads, (tmp_path / "pages.jsonl").read_text().splitlines())
    assert [record["rec_texts"] for record in records] == [[word] for word in words]


def post(port, item):
    body = io.BytesIO()
    body.write(item) if isinstance(item, bytes) else np.save(body, item)
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        connection.request("POST", "/", body.getvalue())
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def is_serving(port):
    try:
        return post(port, b"junk")[0] == 400
    except ConnectionError:
        return False


@pytest.fixture
def port(client_python, private, classifier, tmp_path):
    """Where the example serves the classifier."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free = probe.getsockname()[1]
    command = [client_python, EXAMPLES / "service.py", classifier, "--replicas=2"]
    variables = plain_variables() | private
    with subprocess.Popen([*command, f"--port={free}"], cwd=tmp_path, env=variables) as server:
        try:
            deadline = time.monotonic() + 300
            while not is_serving(free):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.5)
            yield free
        finally:
            server.send_signal(signal.SIGTERM)


def test_the_service_batches_mixed_requests(port, expect):
    wide, narrow = pictures(24, 192), pictures(24, 96)
    expected = [*expect(wide), *expect(narrow)]
    with ThreadPoolExecutor(49) as pool:
        items = [wide[0, :2], *wide, *narrow]
        bad, *answers = pool.map(lambda item: post(port, item), items)
    assert bad[0] == 400
    assert "'x'" in json.loads(bad[1])["error"]
    assert {status for status, _ in answers} == {200}
    bodies = [json.loads(body) for _, body in answers]
    results = [body["result"] for body in bodies]
    np.testing.assert_allclose(results, expected, rtol=0, atol=TOLERANCE)
    assert max(body["batch_size"] for body in bodies) > 1
