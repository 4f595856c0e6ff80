"""The names that the stand-in for Paddle lacks.

Programs that only predict still import their training code, which derives classes from Paddle's
and calls it for decorators and default arguments. So all that works while a module is imported,
and the first real use fails with the name.
"""

from __future__ import annotations

import sys
from abc import ABCMeta
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, NoReturn

from scull._errors import Error


def _needs_paddle(name: str) -> Error:
    return Error(
        f"'{name}' needs Paddle itself. Scull stands in for it here, and has only "
        "paddle.inference and queries about versions and devices",
        "unsupported",
    )


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class _Result:
    """What a call gave during an import."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *arguments: object, **named: object) -> _Result:
        if not _is_importing(sys._getframe()):
            raise _needs_paddle(self._name)
        return self

    def __getattr__(self, name: str) -> _Result:
        if name.startswith("_"):
            raise AttributeError(name)
        return self()

    def _fail(self, *arguments: object, **named: object) -> NoReturn:
        raise _needs_paddle(self._name)

    __bool__ = __iter__ = __len__ = __getitem__ = __float__ = __index__ = __array__ = _fail
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = _fail
    __matmul__ = __lt__ = __le__ = __gt__ = __ge__ = __enter__ = __exit__ = __str__ = _fail


class Absent(ABCMeta):
    """A class that nothing is an instance of."""

    _paddle_name: str

    def __call__(cls, *arguments: object, **named: object) -> _Result:
        return _Result(cls._paddle_name)()

    def __getattr__(cls, name: str) -> Absent:
        # A program's own subclass has only what it defines.
        if name.startswith("_") or "_paddle_name" not in vars(cls):
            raise AttributeError(name)
        setattr(cls, name, member := absent(f"{cls._paddle_name}.{name}"))
        return member


def absent(name: str) -> Absent:
    module, _, own = name.rpartition(".")
    return Absent(own, (), {"_paddle_name": name, "__module__": module})


class StandIn(ModuleType):
    """A package with the given members, and any other as absent."""

    def __init__(self, name: str, /, **members: object) -> None:
        super().__init__(name, "Scull's stand-in for Paddle.")
        self.__spec__ = ModuleSpec(name, None, is_package=True)
        self.__path__ = []
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        if _is_special(name):
            raise AttributeError(name)
        return vars(self).setdefault(name, absent(f"{self.__name__}.{name}"))

    def __call__(self, *arguments: object, **named: object) -> _Result:
        """`import paddle.a.b` replaces the function `paddle.a` with a package."""
        return _Result(self.__name__)()


class Finder:
    """Makes every other module of `paddle`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.startswith("paddle.") else None

    def create_module(self, spec: ModuleSpec) -> StandIn:
        return StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
