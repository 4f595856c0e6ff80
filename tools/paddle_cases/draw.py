"""What a case is written with: a registry, and a source of random attributes and inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray

T = TypeVar("T")
# A variable of the graph under construction, or nested lists of them.
Value = Any
Shape = Sequence[int]

# Who writes a case: Paddle 3 (`pir`), Paddle 2 (`legacy`), Paddle 3 from Paddle 2's file
# (`converted`), or Paddle 3 in its legacy mode (`legacy3`), where few of its functions still work.
API = "pir legacy"
RAW = "legacy converted"


class Draw:
    """One use of an operator. A case's draws share a model, and every second one has open sizes."""

    def __init__(
        self, seed: Sequence[int], index: int, writer: str, feed: dict[str, NDArray[Any]]
    ) -> None:
        self.rng = np.random.default_rng([*seed, index])
        self.index = index
        self.writer = writer
        self.feed = feed

    def number(self, low: int, high: int) -> int:
        """Both ends are included."""
        return int(self.rng.integers(low, high + 1))

    def numbers(self, count: int, low: int, high: int) -> list[int]:
        return [self.number(low, high) for _ in range(count)]

    def real(self, low: float, high: float) -> float:
        return round(float(self.rng.uniform(low, high)), 3)

    def flag(self) -> bool:
        return bool(self.number(0, 1))

    def pick(self, *options: T) -> T:
        return options[self.number(0, len(options) - 1)]

    def turn(self, *options: T) -> T:
        """Each option for two draws in a row, so that it meets both fixed and open sizes."""
        return options[self.index // 2 % len(options)]

    def shape(self, least: int = 1, most: int = 4, smallest: int = 1) -> list[int]:
        """A shape with a rank in the given range."""
        return self.numbers(self.number(least, most), smallest, 5)

    def axis(self, rank: int) -> int:
        return self.number(-rank, rank - 1)

    def axes(self, rank: int) -> list[int]:
        """Distinct, at least one, in any order."""
        return [int(axis) for axis in self.rng.permutation(rank)[: self.number(1, rank)]]

    def input(self, array: ArrayLike, fixed: Sequence[int] | bool = ()) -> Value:
        """An input with these values. `fixed` lists the axes that stay declared, or is True."""
        values = np.array(array, order="C")
        open_axes = self.index % 2 == 1 and fixed is not True
        kept = [] if isinstance(fixed, bool) else [axis % values.ndim for axis in fixed]
        sizes = [-1 if open_axes and i not in kept else n for i, n in enumerate(values.shape)]
        name = f"in{len(self.feed)}"
        self.feed[name] = values
        return paddle.static.data(name, sizes, values.dtype.name)

    def uniform(self, shape: Shape, low: float = -3, high: float = 3) -> NDArray[np.float32]:
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def floats(
        self, shape: Shape, low: float = -3, high: float = 3, fixed: Sequence[int] | bool = ()
    ) -> Value:
        return self.input(self.uniform(shape, low, high), fixed)

    def integers(
        self, shape: Shape, low: int, high: int, dtype: str = "", fixed: Sequence[int] | bool = ()
    ) -> Value:
        values = self.rng.integers(low, high + 1, shape)
        return self.input(values.astype(dtype or self.pick("int32", "int64")), fixed)

    def booleans(self, shape: Shape) -> Value:
        return self.input(self.rng.random(shape) < 0.5)

    def sizes(self, values: ArrayLike, dtype: str = "int32") -> Value:
        """Integers that the model reads from an input."""
        return self.input(np.array(values, dtype), fixed=True)

    def weight(self, shape: Shape, low: float = -1, high: float = 1) -> Value:
        return paddle.assign(self.uniform(shape, low, high))

    def op(
        self, kind: str, inputs: dict[str, Value], outputs: str = "Out", /, **attributes: Any
    ) -> list[Value]:
        """Appends a legacy operator that no function of Paddle's writes.

        An output is `SLOT` or `SLOT:dtype`; one that begins with `-` is computed but not returned.
        """
        block = paddle.static.default_main_program().current_block()
        slots, returned = {}, []
        for output in outputs.split():
            slot, _, dtype = output.lstrip("-").partition(":")
            slots[slot] = block.create_var(dtype=dtype or "float32")
            returned += [] if output.startswith("-") else [slots[slot]]
        given = {slot: value for slot, value in inputs.items() if value is not None}
        block.append_op(type=kind, inputs=given, outputs=slots, attrs=attributes)
        return returned


@dataclass(frozen=True)
class Fused:
    """A result that Paddle needs a GPU for. Scull gets the first, and Paddle runs the second."""

    fused: Value
    plain: Value


Build = Callable[[Draw], Value]


@dataclass(frozen=True)
class Case:
    name: str
    build: Build
    writers: tuple[str, ...]
    draws: int
    renamed: dict[str, str]


CASES: list[Case] = []


def case(writers: str = API, draws: int = 8, **renamed: str) -> Callable[[Build], Build]:
    """Registers a function that builds one draw and returns its results.

    `renamed` is for an operator that no Paddle here runs on a CPU, and that has an exact twin: with
    `twin="operator"`, Paddle runs the twin, and Scull gets the graph with the name replaced.
    """

    def register(build: Build) -> Build:
        CASES.append(Case(build.__name__, build, tuple(writers.split()), draws, renamed))
        return build

    return register
