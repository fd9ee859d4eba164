"""`InferenceSession`: a loaded model behind ONNX Runtime's interface."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ferrule.compiler.feeds import unknown_name
from ferrule.compiler.options import Options
from ferrule.compiler.pending import PendingRun
from ferrule.compiler.program import Program
from ferrule.errors import FeedError, FerruleError, UnsupportedError
from ferrule.forking import no_fork
from ferrule.ort.binding import IOBinding
from ferrule.ort.loading import open_source
from ferrule.ort.options import RunOptions, SessionOptions, log_level
from ferrule.ort.providers import CPU, CUDA, ProviderOptions, Providers, choose_device
from ferrule.ort.translation import translated
from ferrule.ort.values import OrtValue, unwrapped
from ferrule.runtime.executable import Trace
from ferrule.runtime.values import on_host
from ferrule.threads import start_thread

if TYPE_CHECKING:
    from ferrule.ort.profiling import Profiler


@dataclass(frozen=True, repr=False)
class NodeArg:
    """An input or output as the file declares it. A size is a number, a name or None."""

    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, since callers fill in the open sizes."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    _custom_metadata_map: dict[str, str]

    @property
    def custom_metadata_map(self) -> dict[str, str]:
        return dict(self._custom_metadata_map)


class InferenceSession:
    """Runs one model. Any number of threads may share a session, and it survives `fork` and pickling."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        *,
        enable_fallback: Any = True,
        **ignored: Any,
    ) -> None:
        try:
            device = choose_device(providers, provider_options)
        except FeedError as error:
            if not int(enable_fallback):
                raise
            warnings.warn(f"{error}. The model runs on {CPU}", stacklevel=2)
            device = "cpu"
        # Libraries read the attributes that ONNX Runtime's session has, so these have the same names.
        self._sess_options = options = sess_options or SessionOptions()
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._profiler: Profiler | None = None
        if options.enable_profiling:
            with no_fork():
                from ferrule.ort import profiling
            self._profiler = profiling.Profiler(options.profile_file_prefix, CPU if device == "cpu" else CUDA)
        self._profiling_start_time_ns = self._profiler.start_time_ns if self._profiler else 0
        try:
            if device == "cpu" and options._entries.get("session.disable_cpu_ep_fallback") == "1":
                raise UnsupportedError(f"session.disable_cpu_ep_fallback is set, but only {CPU} is left; unset it")
            with self._profiled("model_loading_uri" if self._model_path else "model_loading_array"):
                source = open_source(path_or_bytes, options)
            threads = max(options.intra_op_num_threads, 0) or None
            with self._profiled("session_initialization"):
                self._program = Program(source, Options(device, threads, log_level=log_level(options))).prepare()
        except FerruleError as error:
            if self._profiler:
                self._profiler.writer.detach()
            raise translated(error) from None
        declared = source.interface.metadata["onnx"]
        self._inputs_meta, self._overridable_initializers, self._outputs_meta = (
            [
                NodeArg(name, type, tuple(options._named_sizes.get(size, size) for size in shape))
                for name, type, shape in declared[role]
            ]
            for role in ("inputs", "overridable_initializers", "outputs")
        )
        self._output_names = [value.name for value in self._outputs_meta]
        self._stored_names = {value.name for value in self._overridable_initializers}
        self._model_meta = ModelMetadata(*(declared[field.name.lstrip("_")] for field in fields(ModelMetadata)))

    @contextmanager
    def _profiled(self, name: str) -> Iterator[Trace | None]:
        profiler, start, steps = self._profiler, time.perf_counter(), Trace()
        yield steps if profiler else None
        if profiler:
            profiler.record(name, start, steps)

    def _feeds(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """None leaves an initializer as it is stored."""
        stored = self._stored_names
        return {name: unwrapped(value) for name, value in given.items() if value is not None or name not in stored}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them if none is named."""
        stop = None if run_options is None else lambda: run_options.terminate
        try:
            if isinstance(input_feed, dict) and (self._stored_names or OrtValue in map(type, input_feed.values())):
                input_feed = self._feeds(input_feed)
            if self._profiler is None:
                results = self._program.run(input_feed, stop)
            else:
                with self._profiled("model_run") as steps:
                    results = {name: on_host(x) for name, x in self._program.launch(input_feed, stop, steps).items()}
        except FerruleError as error:
            raise translated(error) from None
        try:
            return [results[name] for name in output_names or self._output_names]
        except KeyError as error:
            raise translated(unknown_name("output", error.args[0], self._output_names)) from None

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(result) for result in self.run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which then calls `callback(results, user_data, error)`. No error is ""."""

        def work(feeds: dict[str, Any]) -> None:
            try:
                results, failure = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # Whoever waits for the callback must hear of any failure.
                results, failure = [], str(error) or type(error).__name__
            callback(results, user_data, failure)

        start_thread(threading.Thread(target=work, args=(dict(input_feed),), name="ferrule-run-async"))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._fill(partial(self._run_on_device, run_options))

    def _run_on_device(self, run_options: RunOptions | None, names: list[str], feeds: dict[str, Any]) -> list[Any]:
        """Like `run`, except that results stay where they were computed."""
        program, stop = self._program, None if run_options is None else lambda: run_options.terminate
        try:
            with self._profiled("model_run") as steps:
                (pending := PendingRun(program.launch(self._feeds(feeds), stop, steps), program.accelerator)).wait()
            return [pending.outputs[name] for name in names]
        except FerruleError as error:
            raise translated(error, RuntimeError) from None

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_statistics(self) -> dict[str, int]:
        """ferrule's own addition: `Program.statistics`."""
        return self._program.statistics

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        family, _, number = self._program.options.device.partition(":")
        return {CUDA: {"device_id": number}, CPU: {}} if family == "cuda" else {CPU: {}}

    _providers, _provider_options = property(get_providers), property(get_provider_options)

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        source, options = self._program.source, self._program.options
        if (device := choose_device(providers, provider_options)) != options.device:
            self._program = Program(source, replace(options, device=device)).prepare()

    def disable_fallback(self) -> None:
        """No effect: a run that fails is never tried again on another provider."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """Write the profile, and give its name. That is empty if profiling is off, as it is afterwards."""
        profiler, self._profiler = self._profiler, None
        try:
            return profiler.finish() if profiler else ""
        except FerruleError as error:
            raise translated(error) from None

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns
