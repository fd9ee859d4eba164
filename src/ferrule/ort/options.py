"""Options of sessions and of runs. Most tune machinery that ferrule does not have, and are only remembered."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from ferrule.errors import RunError, UnsupportedError
from ferrule.ort.translation import translated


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


@dataclass(slots=True, eq=False, kw_only=True)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise translated(RunError(f"{type(self).__name__} has no entry {key!r}; it has {list(self._entries)}"))
        return self._entries[key]


_default_severity = 2


def set_default_logger_severity(severity: int) -> None:
    """For sessions made from now on: 0 is verbose, 1 informs, 2 warns, 3 tells of errors and 4 of fatal ones."""
    global _default_severity
    if severity not in range(5):
        raise translated(RunError(f"there is no logging severity {severity!r}; give 0 to 4"))
    _default_severity = severity


def log_level(options: _Options) -> int:
    """The severity as a level of `logging`, whose five levels are the same."""
    return 10 * (1 + (_default_severity if options.log_severity_level < 0 else options.log_severity_level))


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions(_Options):
    """`intra_op_num_threads` is the most threads that a run uses; 0 means one for each core."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _named_sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Report `size` wherever the model's inputs and outputs declare a size called `name`."""
        self._named_sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """No effect: a model is compiled for every size that it leaves open."""

    def register_custom_ops_library(self, path: str) -> None:
        """No effect: the library is not opened, and a model that uses its ops is refused when it loads."""

    def add_initializer(self, *weights: Any) -> NoReturn:
        # Accepting this and carrying on with the file's weights would give wrong answers.
        raise translated(
            UnsupportedError("weights cannot be replaced through SessionOptions; store them in the model, or feed them")
        )

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions(_Options):
    """Setting `terminate`, from any thread, stops the runs that were given these options."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)
