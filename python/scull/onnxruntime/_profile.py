"""The trace that `enable_profiling` asks for. It has loads and runs, and no steps."""

from __future__ import annotations

import json
import os
import threading
import time
from pathlib import Path

# As many as ONNX Runtime keeps.
_MOST_EVENTS = 1_000_000


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start_ns % 10**9}.json"
        self._events: list[tuple[str, int, int, int]] = []

    def add(self, name: str, since_ns: int) -> None:
        if len(self._events) < _MOST_EVENTS:
            self._events.append((name, since_ns, time.time_ns(), threading.get_native_id()))

    def write(self) -> str:
        common = {"cat": "Session", "pid": os.getpid(), "ph": "X", "args": {}}
        lines = [
            json.dumps(
                common
                | {"name": name, "tid": thread}
                | {"ts": (start - self.start_ns) // 1000, "dur": (end - start) // 1000}
            )
            for name, start, end, thread in self._events
        ]
        Path(self._path).write_text("[\n" + ",\n".join(lines) + "\n]\n")
        return self._path
