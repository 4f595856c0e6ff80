"""The settings of a session and of a run. docs/moving-from-onnxruntime.md says what each does."""

from __future__ import annotations

from enum import IntEnum
from typing import NoReturn

from scull._pending import Pending
from scull.onnxruntime._errors import refusal


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Settings:
    """Its settings are the class's public attributes, and any other name is a mistake."""

    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__} has no setting '{name}'")
        super().__setattr__(name, value)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]


class SessionOptions(_Settings):
    intra_op_num_threads = 0
    inter_op_num_threads = 0
    use_deterministic_compute = False
    use_per_session_threads = True
    enable_profiling = False
    profile_file_prefix = "onnxruntime_profile_"
    optimized_model_filepath = ""
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[str, int] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """The size is reported in place of the name. Runs may still have any."""
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Has no effect: a model is compiled for every size."""

    def has_providers(self) -> bool:
        return False

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise refusal("register_custom_ops_library")

    def add_initializer(self, name: str, value: object) -> NoReturn:
        raise refusal("add_initializer")

    def add_external_initializers(self, names: object, values: object) -> NoReturn:
        raise refusal("add_external_initializers")

    def add_external_initializers_from_files_in_memory(self, *files: object) -> NoReturn:
        raise refusal("add_external_initializers_from_files_in_memory")


class RunOptions(_Settings):
    only_execute_path_to_fetches = False

    def __init__(self) -> None:
        super().__init__()
        self._terminate = False
        self._runs: set[Pending] = set()

    @property
    def terminate(self) -> bool:
        """Ends the runs that have these options, and fails later ones."""
        return self._terminate

    @terminate.setter
    def terminate(self, terminate: bool) -> None:
        self._terminate = terminate
        for run in self._runs.copy() if terminate else ():
            run.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        raise refusal("add_active_adapter")
