"""ONNX Runtime's exceptions. As there, each derives from `Exception` alone."""

from __future__ import annotations

from scull._errors import Error


class Fail(Exception): ...


class InvalidArgument(Exception): ...


class NoSuchFile(Exception): ...


class NoModel(Exception): ...


class EngineError(Exception): ...


class RuntimeException(Exception): ...


class InvalidProtobuf(Exception): ...


class ModelLoaded(Exception): ...


class NotImplemented(Exception): ...


class InvalidGraph(Exception): ...


class EPFail(Exception): ...


# Each with its status, which programs look for in the message.
_STATUSES: dict[type[Exception], str] = {
    Fail: "1 : FAIL",
    InvalidArgument: "2 : INVALID_ARGUMENT",
    NoSuchFile: "3 : NO_SUCHFILE",
    RuntimeException: "6 : RUNTIME_EXCEPTION",
    InvalidProtobuf: "7 : INVALID_PROTOBUF",
    NotImplemented: "9 : NOT_IMPLEMENTED",
    InvalidGraph: "10 : INVALID_GRAPH",
    EPFail: "11 : EP_FAIL",
}
_KINDS: dict[str, type[Exception]] = {
    "model": InvalidGraph,
    "unsupported": NotImplemented,
    "input": InvalidArgument,
    "option": InvalidArgument,
    "device": EPFail,
    "memory": RuntimeException,
}


def failure(kind: type[Exception], message: object) -> Exception:
    return kind(f"[ONNXRuntimeError] : {_STATUSES[kind]} : Scull: {message}")


def translated(error: Error) -> Exception:
    return failure(_KINDS[error.kind], error)


def refusal(what: str) -> Exception:
    return failure(NotImplemented, f"{what} is not supported")
