from typing import Literal

Kind = Literal["model", "unsupported", "input", "device", "memory", "option"]


class Error(RuntimeError):
    """A failure, with a one-line message that names its cause. `kind` says what it is about."""

    __module__ = "scull"

    def __init__(self, message: str, kind: Kind) -> None:
        super().__init__(message)
        self.kind = kind

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.kind), self.__dict__
