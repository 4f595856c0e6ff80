"""Flags for the whole process. They reach the predictors that are created afterwards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from scull import _native
from scull._errors import Error
from scull._model import FlagValue, flag_texts


@contextmanager
def _as_paddle_raises() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if error.kind != "option":
            raise
        raise ValueError(str(error)) from None


def set_flags(flags: Mapping[str, FlagValue]) -> None:
    """Sets all the flags, or raises `ValueError` and sets none."""
    if not isinstance(flags, Mapping):
        raise TypeError("set_flags takes a dict from name to value")
    with _as_paddle_raises():
        _native.set_flags(flag_texts(flags))


def get_flags(flags: str | Sequence[str]) -> dict[str, FlagValue]:
    """The values of one flag or several. Variables are read only for flags that have an effect."""
    names = [flags] if isinstance(flags, str) else flags
    with _as_paddle_raises():
        return {name: _native.get_flag(name) for name in names}
