"""`InferenceSession`: a loaded model behind ONNX Runtime's interface."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from ferrule import api
from ferrule.compiler.feeds import unknown_name
from ferrule.compiler.options import Options
from ferrule.compiler.pending import PendingRun
from ferrule.compiler.program import Program
from ferrule.errors import FerruleError, UnsupportedError
from ferrule.ort.binding import IOBinding
from ferrule.ort.options import RunOptions, SessionOptions, log_level
from ferrule.ort.providers import CPU, CUDA, ProviderOptions, Providers, choose_device
from ferrule.ort.translation import translated
from ferrule.ort.values import OrtValue, unwrapped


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
        **ignored: Any,
    ) -> None:
        device = choose_device(providers, provider_options)
        self._options = options = sess_options or SessionOptions()
        for option in ("optimized_model_filepath", "enable_profiling"):
            if getattr(options, option):
                warnings.warn(f"ferrule writes no file for SessionOptions.{option}", stacklevel=2)
        try:
            source = api.open_model(path_or_bytes)
            if "onnx" not in source.interface.metadata:
                raise UnsupportedError("this model did not come from ONNX; run it with ferrule.compile, or convert it")
            threads = max(options.intra_op_num_threads, 0) or None
            self._program = Program(source, Options(device, threads, log_level=log_level(options))).prepare()
        except FerruleError as error:
            raise translated(error) from None
        declared = source.interface.metadata["onnx"]
        self._inputs, self._initializers, self._outputs = (
            [
                NodeArg(name, type, tuple(options._named_sizes.get(size, size) for size in shape))
                for name, type, shape in declared[role]
            ]
            for role in ("inputs", "overridable_initializers", "outputs")
        )
        self._output_names = [value.name for value in self._outputs]
        self._metadata = ModelMetadata(*(declared[field.name.lstrip("_")] for field in fields(ModelMetadata)))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them if none is named."""
        try:
            if isinstance(input_feed, dict) and OrtValue in map(type, input_feed.values()):
                input_feed = {name: unwrapped(value) for name, value in input_feed.items()}
            results = self._program.run(input_feed, None if run_options is None else lambda: run_options.terminate)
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

        threading.Thread(target=work, args=(dict(input_feed),), name="ferrule-run-async").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._fill(partial(self._run_on_device, run_options))

    def _run_on_device(self, run_options: RunOptions | None, names: list[str], feeds: dict[str, Any]) -> list[Any]:
        """Like `run`, except that results stay where they were computed."""
        program, stop = self._program, None if run_options is None else lambda: run_options.terminate
        try:
            results = program.launch({name: unwrapped(value) for name, value in feeds.items()}, stop)
            (pending := PendingRun(results, program.accelerator)).wait()
            return [pending.outputs[name] for name in names]
        except FerruleError as error:
            raise translated(error) from None

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_statistics(self) -> dict[str, int]:
        """ferrule's own addition: `Program.statistics`."""
        return self._program.statistics

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        family, _, number = self._program.options.device.partition(":")
        return {CUDA: {"device_id": number}, CPU: {}} if family == "cuda" else {CPU: {}}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        source, options = self._program.source, self._program.options
        if (device := choose_device(providers, provider_options)) != options.device:
            self._program = Program(source, replace(options, device=device)).prepare()

    def disable_fallback(self) -> None:
        """No effect: a run that fails is never tried again on another provider."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The name of the profile, which is empty because none is written."""
        return ""
