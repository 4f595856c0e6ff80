"""Times `scull serve` from other processes on loopback, beside the same work without a server.

`text` takes a model with int64 inputs of shape [batch, tokens]. On a CPU it is compared with calls
in this process and with FastAPI over ONNX Runtime, which must both be importable; on a GPU with
`--max-batch 1`. `ocr` takes a folder of pictures, and the options of `scull ocr` after it.
"""

import argparse
import base64
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving.load import load
from tools.harness.command import build_path
from tools.harness.peers import Inputs
from tools.harness.serving import binary_request, posting, serving

TOKENS = 128
PROCESSES = 8 if (os.cpu_count() or 1) >= 16 else 1


def report(name: str, figures: dict[str, float]) -> None:
    print(json.dumps({"case": name, **figures}), flush=True)


def repeated(call: Callable[[], Any], seconds: float) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return times[len(times) // 4 :]


def check(port: int, request: bytes, expected: Any) -> None:
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(request)
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        body = reply.read()[int(reply.getheader("Inference-Header-Content-Length") or 0) :]
    actual = np.frombuffer(body, np.float32)[: expected.size]
    np.testing.assert_allclose(actual, expected.ravel(), atol=1e-2 * abs(expected).max())


def peer(model: Path, request: bytes, expected: Any, seconds: float) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = Path(__file__).with_name("peer.py")
    with subprocess.Popen([sys.executable, script, model, str(port)]) as process:
        try:
            while process.poll() is None:
                time.sleep(0.2)
                with suppress(ConnectionRefusedError):
                    check(port, request, expected)
                    break
            report("FastAPI, 32 clients", load(port, [request], 32, seconds))
        finally:
            process.kill()


def text(
    binary: Path, path: Path, seconds: float, device: str, precision: str, output: str | None
) -> None:
    import scull

    model = scull.Model(path, device, precision)
    ids = np.random.default_rng(0).integers(1000, 9000, (1, TOKENS))
    inputs: Inputs = {
        own.name: ids if "input" in own.name else np.full_like(ids, "mask" in own.name)
        for own in model.inputs
    }
    name = output or model.outputs[0].name
    request, expected = binary_request("m", inputs, [name]), model.run(inputs)[name]
    options = [f"--model=m={path}", f"--device={device}", f"--precision={precision}"]
    with serving(binary, *options) as server:
        check(server.port, request, expected)
        # They take turns, so that a change in the machine's speed meets both.
        turns = [
            (
                1000 * statistics.median(repeated(lambda: model.run(inputs), seconds / 8)),
                load(server.port, [request], 1, seconds / 8)["median_ms"],
            )
            for _ in range(7)
        ]
        inside = statistics.median(own for own, _ in turns)
        added = statistics.median(served - own for own, served in turns)
        report("one client", {"in_process_ms": round(inside, 3), "added_ms": round(added, 3)})
        clients = 32 if device == "cpu" else 64
        figures = load(
            server.port, [request], clients, seconds, 1 if device == "cpu" else PROCESSES
        )
        report(f"{clients} clients", figures | {"resident_mib": round(server.resident_mib())})
    if device != "cpu":
        with serving(binary, *options, "--max-batch=1") as server:
            report("64 clients, unbatched", load(server.port, [request], 64, seconds, PROCESSES))
        return
    for batch in (1, 16):
        joined = {name: own.repeat(batch, 0) for name, own in inputs.items()}
        mean = statistics.mean(repeated(lambda own=joined: model.run(own), seconds))  # type: ignore[misc]
        report(f"in process, batch {batch}", {"rate": round(batch / mean, 1)})
    peer(path, request, expected, seconds)


def ocr(binary: Path, folder: Path, seconds: float, options: list[str]) -> None:
    files = sorted(path for path in folder.iterdir() if path.suffix in (".jpg", ".png"))
    contents = [base64.b64encode(path.read_bytes()).decode() for path in files]
    with serving(binary, "--ocr", *options) as server:
        answer = json.loads(server.call("/ocr", {"file": contents[0]})[1])
        for visualize in (True, False):
            bodies = [json.dumps({"file": own, "visualize": visualize}) for own in contents]
            requests = [posting("/ocr", body.encode()) for body in bodies]
            figures = load(server.port, requests, 32, seconds, min(PROCESSES, 4))
            report(f"POST /ocr, visualize {visualize}", figures)
    copies = 1 + int(1.5 * seconds * figures["rate"]) // len(files)
    command = [*map(str, [binary, "ocr", "--jsonl", "--quiet", *options, *files * copies])]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        lines = [(time.perf_counter(), line) for line in process.stdout or ()]
    served = answer["result"]["ocrResults"][0]["prunedResult"]["rec_texts"]
    if json.loads(lines[0][1])["rec_texts"] != served:
        sys.exit("error: the server and the command read different text")
    warm = lines[len(lines) // 3 :]
    report("scull ocr", {"rate": round((len(warm) - 1) / (warm[-1][0] - warm[0][0]), 1)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["text", "ocr"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--scull", type=Path, default=build_path("release"))
    parser.add_argument("--seconds", type=float, default=8, help="for each figure")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="f32")
    parser.add_argument("--output", help="the one that requests ask for, if not the first")
    own, rest = parser.parse_known_args()
    if own.kind == "text":
        text(own.scull, own.path, own.seconds, own.device, own.precision, own.output)
    else:
        rest += [f"--device={own.device}", f"--precision={own.precision}"]
        ocr(own.scull, own.path, own.seconds, rest)


if __name__ == "__main__":
    main()
