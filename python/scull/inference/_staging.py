"""Whose inputs a run takes and whose outputs a thread reads, when threads use one predictor.

Paddle's predictor has one set of tensors, which a program may pass from thread to thread, one step
at a time. Threads may also share this one, each setting, running and reading for itself. So beside
the latest value of each tensor, every thread has a desk with the values that it set or computed.

Where the two differ, `Staging._choose` decides. Calls that overlap show that threads share the
predictor, since Paddle forbids them. A run on another thread's inputs shows that they pass it on.
If neither has settled a choice, it is an error.

Nothing here locks: each step is one operation on a dict or set, and a lock could be held at a fork.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from scull._errors import Error
from scull._native import OFFSETS_SUFFIX

# NumPy arrays, or tensors on a GPU.
Arrays = dict[str, Any]
# Sequence offsets, by the name of their tensor.
Lods = dict[str, list[list[int]]]
Execute = Callable[[Arrays, Lods], tuple[Arrays, Lods]]

CLONE_ADVICE = "give each thread or request its own predictor, from clone()"
# How long a call that is in doubt stays open for another thread's call to overlap it.
PATIENCE_SECONDS = 1.0


@dataclass
class Value:
    """The contents of a tensor. An input that has only been reshaped has no array.

    An input's offsets are set apart from its data, so they are a value of their own, with no array.
    """

    shape: tuple[int, ...]
    array: Any
    lod: list[list[int]]
    # An input that no run has taken yet, or an output that nobody has copied.
    is_fresh: bool = True
    # How many handovers came before it.
    era: int = 0


@dataclass(eq=False)
class Desk:
    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)


class _Local(threading.local):
    def __init__(self) -> None:
        self.desk = Desk()


class Staging:
    def __init__(self) -> None:
        # Whether calls have overlapped, since the last doubt that no other thread came to settle.
        self.is_shared = False
        self._local = _Local()
        # What Paddle's predictor would hold: the last that any thread set or computed.
        self._latest = Desk()
        # The threads that are in a run or in doubt.
        self._busy: set[Desk] = set()
        self._overlaps = 0
        # Counts the handovers: runs on inputs that another thread had just set.
        self._era = 0
        # The threads that got an error for a doubt. Their desks are cleared for the next request.
        self._refused: list[Desk] = []
        _ALL.add(self)

    def _arrive(self) -> Desk:
        desk = self._local.desk
        if len(self._busy) > (desk in self._busy):
            self.is_shared = True
            self._overlaps += 1
        return desk

    def _is_due(self, own: Value | None) -> bool:
        """Whether a thread may be in the middle of a request of its own, which needs this value."""
        return own is not None and own.is_fresh and own.era == self._era

    def _meets_another(self, desk: Desk) -> bool:
        """Waits for another thread's call, which a program that goes step by step never makes."""
        overlaps, deadline = self._overlaps, time.monotonic() + PATIENCE_SECONDS
        was_busy = desk in self._busy
        try:
            self._busy.add(desk)
            self._arrive()
            while self._overlaps == overlaps and time.monotonic() < deadline:
                time.sleep(0.001)
        finally:
            if not was_busy:
                self._busy.discard(desk)
        self.is_shared = self._overlaps != overlaps
        return self.is_shared

    def _choose(
        self, desk: Desk, name: str, own: Value | None, latest: Value | None, *, takes: bool
    ) -> Value | None:
        """The value that a call means. One that `takes` it is a run or a copy."""
        if own is latest:
            return own
        if self.is_shared:
            # With nothing of its own to take, it may have been handed the latest.
            if self._is_due(own) or not takes or (latest and not latest.is_fresh):
                return own
        elif not self._is_due(own):
            return latest
        if self._meets_another(desk):
            return own
        self._refused.append(desk)
        raise Error(
            f"cannot tell whether this thread's '{name}' is meant, or another's: {CLONE_ADVICE}",
            "input",
        )

    def input(self, name: str) -> Value | None:
        """What this thread has set and not yet run, or else what Paddle would hold."""
        own = self._arrive().inputs.get(name)
        is_own = own and (self.is_shared or self._is_due(own))
        return own if is_own else self._latest.inputs.get(name)

    def output(self, name: str, *, takes: bool = False) -> Value | None:
        desk = self._arrive()
        own, latest = desk.outputs.get(name), self._latest.outputs.get(name)
        value = self._choose(desk, name, own, latest, takes=takes)
        if value and takes:
            value.is_fresh = False
        return value

    def release(self, name: str) -> None:
        """Lets go of an input that this thread is about to fill, to reuse its memory."""
        if (own := self._arrive().inputs.get(name)) and not self.is_shared:
            own.array = None

    def fill(self, name: str, shape: tuple[int, ...], array: Any, lod: list[list[int]]) -> None:
        desk = self._arrive()
        if self._refused:
            refused, self._refused = self._refused, []
            for other in refused:
                other.inputs, other.outputs = {}, {}
        desk.inputs[name] = self._latest.inputs[name] = Value(shape, array, lod, True, self._era)

    def reshape(self, name: str, before: Value | None, shape: tuple[int, ...], array: Any) -> None:
        """Replaces the value that `input` gave, which does not count as filling it."""
        desk = self._local.desk
        is_due = before is desk.inputs.get(name) and self._is_due(before)
        desk.inputs[name] = value = Value(shape, array, [], is_due, self._era)
        if before is self._latest.inputs.get(name):
            self._latest.inputs[name] = value

    def _take_inputs(self, desk: Desk) -> tuple[Arrays, Lods]:
        # Plain loops, since a comprehension's frame would be much of a tiny model's time.
        inputs, arrays, has_own, is_handover = self._latest.inputs.copy(), {}, False, False
        lods = {}
        for own in desk.inputs.values():
            has_own |= self._is_due(own)
        for name, own in desk.inputs.items():
            if own is not inputs[name]:
                self._choose(desk, name, own, inputs[name], takes=not has_own)
        if self.is_shared:
            for name in desk.inputs:
                inputs.pop(name + OFFSETS_SUFFIX, None)
            inputs |= desk.inputs
        for name, value in inputs.items():
            is_handover |= value.is_fresh and not has_own
            value.is_fresh = False
            if value.array is not None:
                arrays[name] = value.array
            elif value.lod:
                lods[name.removesuffix(OFFSETS_SUFFIX)] = value.lod
        self._era += is_handover
        return arrays, lods

    def run(self, execute: Execute, given: Arrays | None = None) -> Arrays:
        """Runs on `given`, or else on this thread's inputs or those that it was handed."""
        desk, era, outputs = self._local.desk, self._era, {}
        try:
            self._busy.add(desk)
            self._arrive()
            # Their memory serves this run, and if it fails they must not pass for its results.
            desk.outputs = self._latest.outputs = {}
            arrays, lods = execute(*(self._take_inputs(desk) if given is None else (given, {})))
            for name, array in arrays.items():
                outputs[name] = Value(array.shape, array, lods.get(name, []), given is None, era)
            desk.outputs = self._latest.outputs = outputs
            return arrays
        finally:
            self._busy.discard(desk)


_ALL: weakref.WeakSet[Staging] = weakref.WeakSet()


def _forget_other_threads() -> None:
    for staging in _ALL:
        staging._busy.clear()
        staging.is_shared = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
