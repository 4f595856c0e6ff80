"""Closed-loop clients on plain sockets, which cost far less than a client library's."""

import re
import selectors
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

LENGTH = re.compile(rb"\ncontent-length: (\d+)", re.IGNORECASE)


def _drive(
    port: int, requests: Sequence[bytes], start: float, end: float, clients: int
) -> list[float]:
    """The seconds that each request took, of those that ended between `start` and `end`."""
    selector, buffer, times = selectors.DefaultSelector(), bytearray(1 << 20), []
    # By connection: when its request was sent, and the bytes of the answer that are to come.
    waiting: dict[socket.socket, tuple[float, int | None]] = {}
    sent = 0

    def send(connection: socket.socket) -> None:
        nonlocal sent
        waiting[connection], sent = (time.perf_counter(), None), sent + 1
        connection.sendall(requests[sent % len(requests)])

    for _ in range(clients):
        connection = socket.create_connection(("127.0.0.1", port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        selector.register(connection, selectors.EVENT_READ, connection)
        send(connection)
    while time.time() < end:
        for key, _ in selector.select(1):
            (since, left), count = waiting[key.data], key.data.recv_into(buffer)
            if left is None:
                head = buffer[: buffer.index(b"\r\n\r\n", 0, count) + 4]
                if not head.startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(buffer[:count].decode())
                left = len(head) + int(LENGTH.findall(head)[0])
            waiting[key.data] = since, left - count
            if left == count:
                times += [time.perf_counter() - since] if start < time.time() < end else []
                send(key.data)
    for connection in waiting:
        connection.close()
    return times


def load(
    port: int, requests: Sequence[bytes], clients: int, seconds: float, processes: int = 1
) -> dict[str, float]:
    """It warms up for half as long first."""
    start = time.time() + seconds / 2
    with ProcessPoolExecutor(processes) as pool:
        drive = partial(_drive, port, requests, start, start + seconds)
        times = np.concatenate([*pool.map(drive, [clients // processes] * processes)])
    median, p99 = np.percentile(1000 * times, [50, 99]).round(3).tolist()
    return {"rate": round(len(times) / seconds, 1), "median_ms": median, "p99_ms": p99}
