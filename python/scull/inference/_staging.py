"""Whose inputs a run takes and whose outputs a thread reads, when threads share a predictor.

Paddle's predictor has one set of tensors, which a program may pass from thread to thread. That
works here too. But every thread also has a desk with the inputs that it set and the outputs that
they gave, so threads that each set, run and read do not disturb one another.

Nothing here locks: each step is one operation on a dict or set, and a lock could be held at a fork.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scull._native import OFFSETS_SUFFIX

# NumPy arrays, or tensors on a GPU.
Arrays = dict[str, Any]


@dataclass(slots=True)
class Value:
    """The contents of a tensor. An input that has only been reshaped has no array."""

    shape: tuple[int, ...]
    array: Any
    lod: list[list[int]]
    # An input that no run has taken yet, or an output that nobody has copied.
    is_fresh: bool = True
    setter: weakref.ref[Desk] | None = None


@dataclass(eq=False)
class Desk:
    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    has_run: bool = False


def _listed(array: Any) -> Any:
    return (array if isinstance(array, np.ndarray) else array.numpy()).tolist()


class _Local(threading.local):
    def __init__(self) -> None:
        self.desk = Desk()


class Staging:
    def __init__(self, with_offsets: list[str]) -> None:
        # The inputs whose sequence offsets the model reads.
        self.with_offsets = with_offsets
        self._local = _Local()
        # What Paddle's predictor would hold: the last that any thread set or computed.
        self._latest = Desk()
        self._running: set[Desk] = set()
        # Set once two threads use the predictor at the same time. Paddle does not allow that, so
        # the program is not one that passes tensors between threads that have their own.
        self._is_contended = False

    def _choose(self, own: Value | None, latest: Value | None) -> Value | None:
        return own if own and (own.is_fresh or self._is_contended) else latest

    def input(self, name: str) -> Value | None:
        return self._choose(self._local.desk.inputs.get(name), self._latest.inputs.get(name))

    def output(self, name: str) -> Value | None:
        desk = self._local.desk
        own = desk.outputs.get(name)
        if self._is_contended and desk.has_run:
            return own
        # There is no latest while another thread's run is in progress.
        return self._choose(own, self._latest.outputs.get(name)) or own

    def release(self, name: str) -> None:
        """Lets go of an input that this thread is about to fill, to reuse its memory."""
        if (own := self._local.desk.inputs.get(name)) and not (self._is_contended or self._running):
            own.array = None

    def fill(self, name: str, array: Any) -> None:
        desk = self._local.desk
        own, replaced = desk.inputs.get(name), self._latest.inputs.get(name)
        if self._running or (replaced and replaced.is_fresh and replaced is not own):
            self._is_contended = True
        value = Value((*array.shape,), array, own.lod if own else [], True, weakref.ref(desk))
        desk.inputs[name] = self._latest.inputs[name] = value

    def amend(self, name: str, value: Value) -> None:
        """Changes an input's shape or offsets, which does not count as filling it."""
        desk = self._local.desk
        own = desk.inputs.get(name)
        value.is_fresh, value.setter = bool(own and own.is_fresh), weakref.ref(desk)
        desk.inputs[name] = self._latest.inputs[name] = value

    def run(self, execute: Callable[[Arrays], Arrays]) -> None:
        """Runs on this thread's inputs, or on those that it was handed."""
        desk = self._local.desk
        try:
            self._running.add(desk)
            if len(self._running) > 1:
                self._is_contended = True
            # Their memory serves this run, and if it fails they must not pass for its results.
            desk.outputs = self._latest.outputs = {}
            desk.has_run = True
            # Plain loops, since a comprehension's frame would be much of a tiny model's time.
            has_own = self._is_contended and bool(desk.inputs)
            for value in desk.inputs.values():
                has_own |= value.is_fresh
            inputs = self._latest.inputs | desk.inputs if has_own else self._latest.inputs.copy()
            arrays, outputs = {}, {}
            for name, value in inputs.items():
                if value.array is not None:
                    arrays[name] = value.array
            for name in self.with_offsets:
                if name in arrays and inputs[name].lod:
                    arrays[name + OFFSETS_SUFFIX] = np.array(inputs[name].lod[0], np.int64)
            for name, array in execute(arrays).items():
                outputs[name] = Value(array.shape, array, [])
                if self.with_offsets and (owner := outputs.get(name.removesuffix(OFFSETS_SUFFIX))):
                    owner.lod = [] if owner.array is array else [_listed(array)]
            for value in inputs.values():
                # A thread that handed its inputs over reads the outputs that they gave.
                if not has_own and value.is_fresh and value.setter and (setter := value.setter()):
                    setter.outputs = outputs
                value.is_fresh = False
            desk.outputs = self._latest.outputs = outputs
        finally:
            self._running.discard(desk)
