"""Inputs and outputs that stay where they are from run to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from scull import gpu
from scull.onnxruntime._errors import InvalidArgument, failure
from scull.onnxruntime._values import OrtValue, gpu_named

if TYPE_CHECKING:
    from scull.onnxruntime._session import InferenceSession


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        # Each has its tensor, or else the GPU that it is wanted on, if any.
        self._outputs: dict[str, OrtValue | gpu.Gpu | None] = {}
        self._results: dict[str, OrtValue] = {}
        # Those bound by address. Nothing orders their owner's work with a run, as DLPack would.
        self._borrowed: set[tuple[bool, str]] = set()

    def _bind_input(self, name: str, value: Any) -> None:
        if name not in self._session._input_names:
            raise failure(InvalidArgument, f"the model has no input '{name}'")
        self._borrowed.discard((True, name))
        self._inputs[name] = value

    def _bind_output(self, name: str, value: OrtValue | gpu.Gpu | None) -> None:
        self._borrowed.discard((False, name))
        self._results.pop(name, None)
        self._outputs[name] = value

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._bind_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, ortvalue._data)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = gpu_named(device_type, device_id)
        self._bind_input(name, OrtValue._at(device, element_type, shape, buffer_ptr)._data)
        if device:
            self._borrowed.add((True, name))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a buffer, each run makes one on that device."""
        device = gpu_named(device_type, device_id)
        if buffer_ptr is None:
            self._bind_output(name, device)
            return
        if element_type is None or shape is None:
            raise ValueError("an output's buffer needs an element_type and a shape")
        self._bind_output(name, OrtValue._at(device, element_type, shape, buffer_ptr))
        if device:
            self._borrowed.add((False, name))

    def synchronize_inputs(self) -> None:
        if device := self._session._model.gpu:
            device.synchronize()

    def synchronize_outputs(self) -> None:
        self.synchronize_inputs()

    def get_outputs(self) -> list[OrtValue]:
        """In the order that they were bound."""
        bound = [self._results.get(name, own) for name, own in self._outputs.items()]
        if not all(isinstance(own, OrtValue) for own in bound):
            raise RuntimeError("an output has no value before run_with_iobinding")
        return [own for own in bound if isinstance(own, OrtValue)]

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        outputs = self.get_outputs()
        return [
            own.numpy().copy() if own.device_name() == "cpu" else own.numpy() for own in outputs
        ]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()
