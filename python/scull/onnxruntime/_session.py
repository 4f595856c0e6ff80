"""`InferenceSession`."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from scull import gpu
from scull._errors import Error
from scull.onnxruntime import _loading, _providers
from scull.onnxruntime._binding import IOBinding
from scull.onnxruntime._errors import Fail, InvalidArgument, failure, translated
from scull.onnxruntime._loading import ModelMetadata, NodeArg
from scull.onnxruntime._options import RunOptions, SessionOptions
from scull.onnxruntime._profile import Profile
from scull.onnxruntime._values import OrtValue

Feed = Mapping[str, Any]
Names = Sequence[str]


class InferenceSession:
    """A model, as ONNX Runtime presents it. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, (str, bytes, os.PathLike)):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, (SessionOptions, type(None))):
            raise TypeError("sess_options must be Scull's SessionOptions")
        source = self._source = os.fspath(path_or_bytes)
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        options = self._sess_options = sess_options or SessionOptions()
        self._enable_fallback = bool(int(kwargs.get("enable_fallback", 1)))
        self._profile = Profile(options.profile_file_prefix) if options.enable_profiling else None
        self._load(_providers.usable(providers, provider_options))
        if options.optimized_model_filepath:
            _loading.save_copy(source, options.optimized_model_filepath)

    def _load(self, chosen: _providers.Chosen) -> None:
        start, options = time.time_ns(), self._sess_options
        loaded = _loading.load(self._source, options, chosen, self._enable_fallback)
        self._model, self._context, self._provider_options = loaded
        self._providers = [*self._provider_options]
        described = _loading.ports(self._model, options._sizes)
        self._inputs_meta, self._outputs_meta, self._overridable_initializers = described
        self._needed = [own.name for own in self._model.inputs]
        self._input_names = {own.name for own in self._inputs_meta + self._overridable_initializers}
        self._output_types = {own.name: own.dtype for own in self._model.outputs}
        self._output_names = [own.name for own in self._outputs_meta]
        if self._profile:
            self._profile.add("session_initialization", start)

    def get_inputs(self) -> list[NodeArg]:
        return [*self._inputs_meta]

    def get_outputs(self) -> list[NodeArg]:
        return [*self._outputs_meta]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [*self._overridable_initializers]

    def get_modelmeta(self) -> ModelMetadata:
        return _loading.metadata(self._model)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [*self._providers]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {
            name: ({} if name == _providers.CPU else {"device_id": "0"}) | options
            for name, options in self._provider_options.items()
        }

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """Loads the model again, if they differ."""
        chosen = _providers.usable(providers, provider_options)
        for provider in providers or ():
            name = provider if isinstance(provider, str) else provider[0]
            if name not in _providers.get_all_providers():
                raise RuntimeError(f"Unknown Provider Type: {name}")
        if [*chosen.items()] != [*self._provider_options.items()]:
            self._load(chosen)

    def disable_fallback(self) -> None:
        """Makes a GPU that cannot be opened an error, and not a warning."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def _execute(
        self,
        names: Names,
        feed: Feed,
        options: RunOptions | None,
        out: dict[str, Any] | None = None,
        on_gpu: bool = False,
    ) -> list[Any]:
        start = time.time_ns() if self._profile else 0
        inputs = {
            name: value._data if isinstance(value, OrtValue) else value
            for name, value in feed.items()
            if value is not None
        }
        try:
            if options is not None:
                outputs = self._stoppably(inputs, options, out, on_gpu)
            elif self._context:
                outputs = self._context._native.run(inputs, out, False, on_gpu)
            else:
                outputs = self._model._native.run(inputs, out, on_gpu)
            if self._profile:
                self._profile.add("model_run", start)
            return [outputs[name] for name in names]
        except KeyError as error:
            raise failure(InvalidArgument, f"the model has no output {error}") from None
        except Error as error:
            if missing := [name for name in self._needed if name not in inputs]:
                # Programs and tests look for these words.
                text = f"Required inputs ({missing}) are missing from input feed ({[*feed]})."
                raise ValueError(text) from None
            raise translated(error) from None

    def _stoppably(
        self, inputs: dict[str, Any], options: RunOptions, out: dict[str, Any] | None, on_gpu: bool
    ) -> dict[str, Any]:
        terminated = failure(Fail, "the run was ended by RunOptions.terminate")
        if options.terminate:
            raise terminated
        if self._context:
            outputs = self._context._native.run(inputs, out, False, on_gpu)
        elif self._model.gpu:
            outputs = self._model._native.run(inputs, out, on_gpu)
        else:
            run = self._model.submit(inputs, out=out)
            options._runs.add(run)
            try:
                if options.terminate:
                    run.cancel()
                outputs = run.result()
            except Error:
                if options.terminate:
                    raise terminated from None
                raise
            finally:
                run.cancel()
                options._runs.discard(run)
        if options._entries.get("memory.enable_memory_arena_shrinkage"):
            (self._context or self._model).shrink()
        return outputs

    def run(
        self, output_names: Names | None, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs in the order of their names. With no names, all in the model's."""
        return self._execute(output_names or self._output_names, input_feed, run_options)

    def run_async(
        self,
        output_names: Names | None,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Calls back on another thread, with the outputs or with an error's text."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, text = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, text = [], str(error)
            callback(outputs, user_data, text)

        threading.Thread(target=work).start()

    def run_with_ort_values(
        self,
        output_names: Names | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        names = output_names or self._output_names
        outputs = self._execute(names, input_dict_ort_values, run_options)
        return [OrtValue(own, self._output_types[name]) for name, own in zip(names, outputs)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        wanted, here = iobinding._outputs, self._model.gpu
        if not wanted:
            raise failure(InvalidArgument, "no output is bound")
        if iobinding._borrowed and here and not self._context:
            here.synchronize()
        inputs = {
            name: own.numpy() if isinstance(own, gpu.Tensor) and not here else own
            for name, own in iobinding._inputs.items()
        }
        owned = {name: own for name, own in wanted.items() if isinstance(own, OrtValue)}
        out = {name: own._data for name, own in owned.items() if here or own.device_name() == "cpu"}
        on_gpu = here is not None and here in wanted.values()
        outputs = self._execute([*wanted], inputs, run_options, out, on_gpu)
        for (name, place), data in zip(wanted.items(), outputs):
            if isinstance(place, OrtValue):
                if name not in out:
                    place.update_inplace(data)
                continue
            if isinstance(data, gpu.Tensor) and data.gpu != place:
                data = data.numpy()
            if place and not isinstance(data, gpu.Tensor):
                data = place.from_host(data)
            iobinding._results[name] = OrtValue(data, self._output_types[name])

    def end_profiling(self) -> str:
        """Writes the trace and gives its path."""
        profile, self._profile = self._profile, None
        return profile.write() if profile else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_ns if self._profile else 0

    def get_tuning_results(self) -> list[Any]:
        """Scull keeps its own in a tuning file."""
        return []
