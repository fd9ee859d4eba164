"""Options of sessions and of runs. Most tune machinery that ferrule does not have, and are only remembered."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.errors import RunError
from ferrule.forking import no_fork
from ferrule.ort.translation import translated
from ferrule.ort.values import OrtValue

if TYPE_CHECKING:
    from ferrule.ir import Array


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


def set_seed(seed: int) -> None:
    """Make the random ops that have no seed of their own repeatable, from now on."""
    with no_fork():
        from ferrule.ops import random

    random.set_seed(seed)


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
    _initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _external: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _files: dict[str, Array] = field(default_factory=dict, init=False, repr=False)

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

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Use `value` in place of the initializer of this name, in any model that has one."""
        _add(self._initializers, [name], [_array(name, value)])

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Give the values of initializers with external data, whose files then need not exist."""
        _add(self._external, names, [_array("an external initializer", value) for value in values])

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Give the first `lengths` bytes of `buffers` as the files of external data with these names."""
        contents = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        if len(lengths) != len(contents) or any(not 0 <= n <= len(c) for n, c in zip(lengths, contents, strict=True)):
            sizes = list(map(len, contents))
            raise translated(
                RunError(f"the lengths {list(lengths)} do not fit buffers of {sizes} bytes; give one each")
            )
        contents = [content[:length] for content, length in zip(contents, lengths, strict=True)]
        _add(self._files, list(map(os.path.normpath, names)), contents)

    def has_providers(self) -> bool:
        return False


def _array(name: str, value: OrtValue) -> Array:
    if not isinstance(value, OrtValue):
        raise translated(RunError(f"{name} is given a {type(value).__name__}; use OrtValue.ortvalue_from_numpy"))
    return value.numpy()


def _add(arrays: dict[str, Array], names: Sequence[str], values: Sequence[Array]) -> None:
    if len(names) != len(values):
        raise translated(RunError(f"there are {len(names)} names for {len(values)} values; give one each"))
    for name, value in zip(names, values, strict=True):
        if name in arrays:
            raise translated(RunError(f"a value for {name!r} has already been added; use new SessionOptions"))
        arrays[name] = value


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions(_Options):
    """Setting `terminate`, from any thread, stops the runs that were given these options."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)
