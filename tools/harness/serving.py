"""Starts `scull serve`, and speaks to it without a client library."""

import http.client
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tools.harness.agreement import Array
from tools.harness.command import CommandError

DATATYPES = {"float32": "FP32", "int64": "INT64", "int32": "INT32", "bool": "BOOL"}


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[str]
    port: int
    grpc_port: int
    errors: IO[bytes]

    def call(self, path: str, body: Any = None, **headers: str) -> tuple[int, bytes]:
        """A POST if there is a body, which is bytes or goes as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("GET" if body is None else "POST", path, data, named)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def metric(self, start: str) -> float:
        """The sum of the series that begin so."""
        lines = self.call("/metrics")[1].decode().splitlines()
        return sum(float(own.split()[-1]) for own in lines if own.startswith(f"scull_{start}"))

    def log(self) -> str:
        return os.pread(self.errors.fileno(), 1 << 24, 0).decode()

    def resident_mib(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1024


@contextmanager
def serving(binary: Path, *arguments: object, **variables: str) -> Iterator[Server]:
    command = [*map(str, [binary, "serve", "--http-port=0", "--grpc-port=0", *arguments])]
    environment = os.environ | variables
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=-1, stderr=log, text=True, env=environment) as process,
    ):
        try:
            assert process.stdout
            ports = re.findall(r":(\d+)", process.stdout.readline())
            if not ports:
                raise CommandError(os.pread(log.fileno(), 1 << 16, 0).decode())
            yield Server(process, int(ports[0]), int(ports[1]), log)
        finally:
            process.kill()


def posting(path: str, body: bytes, **headers: object) -> bytes:
    """A whole HTTP request."""
    headers = {"Host": "localhost", "Content_Length": len(body)} | headers
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


def binary_request(model: str, inputs: Mapping[str, Array], outputs: Sequence[str] = ()) -> bytes:
    described = [
        {"name": name, "datatype": DATATYPES[own.dtype.name], "shape": own.shape}
        | {"parameters": {"binary_data_size": own.nbytes}}
        for name, own in inputs.items()
    ]
    fields = {"inputs": described, "parameters": {"binary_data_output": True}}
    asked = {"outputs": [{"name": name} for name in outputs]} if outputs else {}
    head = json.dumps(fields | asked).encode()
    body = b"".join([head, *(own.tobytes() for own in inputs.values())])
    return posting(f"/v2/models/{model}/infer", body, Inference_Header_Content_Length=len(head))
