"""What a model does to its inputs and outputs, on its device."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Union

from scull._errors import Error


@dataclass(frozen=True)
class Preparation:
    """Makes the input `NAME` take uint8 pictures `[N, height, width, channels]` of any size.

    They are resized to `size`, a height and a width, or else to the model's own. With
    `size_per_run` the input `NAME.size` gives them, as two int64. `channels` names the picture's
    channel for each of the model's, which gets `(value - mean) / std`.

    With `crop` there is one picture, and the input `NAME.quads` gives the corners of each item as
    float32 `[N, 4, 2]`. With `pad` too, `NAME.widths` gives in int32 the columns that each fills.
    """

    __module__ = "scull"

    size: tuple[int, int] | None = None
    size_per_run: bool = False
    channels: Sequence[int] | None = None
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    crop: bool = False
    pad: bool = False

    def __post_init__(self) -> None:
        if self.size is not None and self.size_per_run:
            raise Error("a preparation has a size or a size_per_run, and not both", "option")
        if self.pad and not self.crop:
            raise Error("a preparation pads only what it crops", "option")
        for name in ("size", "channels"):
            if (given := getattr(self, name)) is not None:
                counts = tuple(map(operator.index, given))
                if min(counts, default=-1) < 0 or (name == "size" and len(counts) != 2):
                    raise Error(f"{name} cannot be {list(counts)}", "option")
                object.__setattr__(self, name, counts)
        for name in ("mean", "std"):
            given = getattr(self, name)
            values = given if isinstance(given, Iterable) else [given]
            object.__setattr__(self, name, tuple(map(float, values)))


@dataclass(frozen=True)
class Threshold:
    """Replaces the output `NAME` with `NAME.mask`, which is true where it is above `value`."""

    __module__ = "scull"

    value: float


@dataclass(frozen=True)
class ArgMax:
    """Replaces the output `NAME` with `NAME.indices` and `NAME.values` of the largest on `axis`."""

    __module__ = "scull"

    axis: int = -1


@dataclass(frozen=True)
class TopK:
    """As `ArgMax`, for the `k` largest on the last axis, the largest first."""

    __module__ = "scull"

    k: int

    def __post_init__(self) -> None:
        if operator.index(self.k) < 1:
            raise Error(f"k must be a count from 1 up, found {self.k}", "option")


Reduction = Union[Threshold, ArgMax, TopK]
