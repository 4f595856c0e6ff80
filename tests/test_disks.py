"""A killed download, a full disk and a home that cannot be written lose nothing and stop no run.

Permissions do not bind root, so a limit on file size stands for a full disk, and a home below a
plain file for a read-only one.
"""

import hashlib
import resource
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

ADDRESS = "hf://owner/name/model.onnx"
COLUMNS = 1 << 16
PATIENCE_SECONDS = 60


class Hub(ThreadingHTTPServer):
    """Serves one model in two files, on the loopback address."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.flowing = {}, threading.Event()
        self.flowing.set()

    def publish(self, version):
        """y = x * version + version. The weights hold the first number and the graph the second."""
        weights = numpy_helper.from_array(np.full(COLUMNS, version, np.float32), "w")
        self.files["model.data"] = weights.raw_data
        onnx.external_data_helper.set_external_data(weights, "model.data")
        weights.ClearField("raw_data")
        nodes = [helper.make_node("Mul", "xw", "p"), helper.make_node("Add", "pb", "y")]
        ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1])] for name in "xy"]
        constants = [weights, numpy_helper.from_array(np.float32(version), "b")]
        model = helper.make_model(helper.make_graph(nodes, "g", *ports, constants))
        self.files["model.onnx"] = model.SerializeToString()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.files[self.path.rpartition("/")[2]]
        self.send_response(200)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content[:COLUMNS])
            if content[COLUMNS:] and self.server.flowing.wait(PATIENCE_SECONDS):
                self.wfile.write(content[COLUMNS:])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with Hub() as server:
        server.publish(1)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.flowing.set()
        server.shutdown()


class User:
    """Has a home and a temporary folder of their own, and knows no hub but the test's."""

    def __init__(self, binary, folder, hub):
        self.binary, self.folder = binary, folder
        self.cache = folder / "home/.cache/scull/hub"
        self.variables = {
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "tmp"),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        }
        (folder / "tmp").mkdir()
        np.save(folder / "x.npy", np.float32([10]))

    @contextmanager
    def running(self, *arguments, full_disk=False, stderr=subprocess.PIPE):
        def prepare():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if full_disk:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (COLUMNS, COLUMNS))

        with subprocess.Popen(
            [self.binary, *arguments],
            cwd=self.folder,
            env=self.variables,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            text=True,
            preexec_fn=prepare,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def call(self, *arguments, **conditions):
        """Gives the exit code and the messages."""
        with self.running(*arguments, **conditions) as process:
            messages = process.communicate(timeout=PATIENCE_SECONDS)[1]
            return process.returncode, messages

    def result(self, **variables):
        self.variables |= variables
        code, messages = self.call("run", ADDRESS, "--input=x.npy", "--output=out")
        assert code == 0, messages
        return set(np.load(self.folder / "out/output_0.npy").tolist())

    def partial_bytes(self):
        return sum(path.stat().st_size for path in self.cache.glob(".partial/*/*"))


@pytest.fixture
def user(scull, tmp_path, hub):
    return User(scull.binary, tmp_path, hub)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_download_leaves_the_old_model_and_is_cleared_away(hub, user, number):
    assert user.result() == {11}
    hub.publish(2)
    hub.flowing.clear()
    with user.running("inspect", ADDRESS) as process:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while user.partial_bytes() < COLUMNS:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        process.send_signal(number)
        assert process.wait(PATIENCE_SECONDS) == -number
    hub.flowing.set()
    assert user.result(HF_HUB_OFFLINE="1") == {11}
    assert user.result(HF_HUB_OFFLINE="0") == {22}
    assert user.partial_bytes() == 0


def test_on_a_full_disk_the_old_graph_stays_with_the_old_weights(hub, user):
    code, message = user.call("inspect", ADDRESS, full_disk=True)
    assert (code, message.count("\n")) == (1, 1)
    assert "cannot write to" in message
    assert "SCULL_CACHE_DIR" in message

    assert user.result() == {11}
    hub.publish(2)
    code, message = user.call("bench", ADDRESS, "--runs=1", full_disk=True)
    assert code == 0
    assert "using the cached copy" in message
    assert user.partial_bytes() == 0
    assert user.result(HF_HUB_OFFLINE="1") == {11}


def test_without_a_home_to_write_to_a_download_is_temporary(user):
    (user.folder / "home").touch()
    assert user.result() == {11}
    assert "temporary folder" in user.call("inspect", ADDRESS)[1]
    assert not any((user.folder / "tmp").iterdir())


def test_a_cache_that_cannot_be_written_still_serves(hub, user):
    assert user.result() == {11}
    (user.cache / ".partial").rmdir()
    (user.cache / ".partial").touch()
    assert user.call("inspect", ADDRESS) == (0, "")
    hub.publish(2)
    assert user.result() == {11}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_log_on_a_full_disk_stops_nothing(user):
    with Path("/dev/full").open("w") as full:
        assert user.call("bench", ADDRESS, "--runs=1", "-vv", stderr=full)[0] == 0
        assert user.call("inspect", "absent.onnx", stderr=full)[0] == 1


def test_outputs_that_do_not_fit_on_the_disk_are_an_error(user):
    assert user.result() == {11}
    code, message = user.call("run", ADDRESS, "--input=x.npy", "--output=out", full_disk=True)
    assert code == 1
    assert "cannot write out/output_0.npy" in message
