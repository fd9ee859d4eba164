"""`ferrule.quantize`: calibrate, convert, spare layers until the error is within its limit, measure and save."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from ferrule.compiler.feeds import unknown_name
from ferrule.compiler.options import Options
from ferrule.compiler.program import Program
from ferrule.errors import FeedError, RunError, UnsupportedError
from ferrule.formats.onnx.external import external_files
from ferrule.quantization.calibration import calibrate
from ferrule.quantization.conversion import convert
from ferrule.quantization.correction import output_shifts
from ferrule.quantization.layers import all_layers, negligible, reason_for_float
from ferrule.quantization.measuring import Feeds, error_of, median_seconds, results_of
from ferrule.quantization.model import Model, graphs_in
from ferrule.quantization.preparation import prepare
from ferrule.quantization.report import Report
from ferrule.quantization.sensitivity import Sensitivity
from ferrule.quantization.settings import Settings


def quantize(
    model: Any,
    destination: str | os.PathLike[str],
    *,
    mode: str | None = None,
    data: Iterable[Feeds] | None = None,
    validation: Iterable[Feeds] | None = None,
    calibration: str = Settings.calibration,
    percentile: float = Settings.percentile,
    bits: int = 8,
    block_size: int = Settings.block_size,
    max_error: float | None = None,
    exclude: Iterable[str] = (),
    reduce_range: bool = False,
    threads: int | None = None,
    timing: bool = True,
) -> Report:
    """Write `model`, which is a path, bytes, an `onnx.ModelProto` or a `Graph`, as a quantised ONNX file.

    `mode` is "static", "dynamic" or "weights". It defaults to "weights" for 4 `bits`, else to "static" if there is
    `data`, else to "dynamic". `data` gives the feeds of one run after another, to calibrate on by "minmax",
    "percentile" or "mse". Error and time are measured on `validation`, or else on `data`. With `max_error`, the layers
    that hurt most stay in float. So do the nodes that `exclude` names.
    """
    mode = mode or ("weights" if bits != 8 else "dynamic" if data is None else "static")
    excluded = frozenset([exclude] if isinstance(exclude, str) else exclude)
    settings = Settings(mode, calibration, percentile, bits, block_size, reduce_range=reduce_range, exclude=excluded)
    Options(threads=threads)
    path = _destination(destination, model)
    samples = _samples(data, "data")
    checks = samples if validation is None else _samples(validation, "validation")
    if max_error is not None:
        if not isinstance(max_error, Real) or not max_error > 0:
            raise UnsupportedError(f"max_error={max_error!r} is not possible; give a number above 0, such as 0.02")
        if not checks:
            raise FeedError("a limit on the error needs samples to measure it on; give some as data")

    original = prepare(model)
    reasons = _reasons_for_float(original, settings)
    ranges = calibrate(original, samples, settings, threads) if mode == "static" else {}
    chosen = [layer for layer in all_layers(original) if layer.name not in reasons]
    reasons |= dict.fromkeys(negligible(chosen, {x: found.rows for x, found in ranges.items()}), "too small to gain")
    settings = replace(settings, exclude=excluded.union(reasons))
    exact = original.compile(threads) if checks else None
    expected = list(results_of(exact, checks)) if exact else []

    def attempt(spared: Iterable[str]) -> tuple[Model, dict[str, str], Program | None, float | None]:
        narrowed = replace(settings, exclude=settings.exclude.union(spared))
        result, forms = convert(original, narrowed, ranges)
        if shifts := output_shifts(original, result, forms, samples, threads):
            result, forms = convert(original, narrowed, ranges, shifts=shifts)
        program = result.compile(threads) if checks else None
        return result, forms, program, error_of(results_of(program, checks), expected) if program else None

    result, forms, program, error = attempt(())
    first_error = None
    alone: dict[str, float] = {}
    if max_error is not None and error is not None and error > max_error:
        search = Sensitivity(original, settings, ranges, checks, expected, threads)
        first_error, alone = error, dict(sorted(search.errors.items(), key=lambda item: -item[1]))
        order, count, step = search.worst_first, max(search.count_for(max_error), 1), 1
        # The search leaves shortcuts in float, so the real model may need a few layers more.
        while True:
            result, forms, program, error = attempt(order[:count])
            if error is not None and error <= max_error:
                break
            if count >= len(order):
                raise RunError(
                    f"the error is {error:.3g} even with every layer in float, so the model is random or its limit of "
                    f"{max_error:.3g} is finer than float32; raise max_error"
                )
            count, step = count + step, 2 * step
        reasons |= dict.fromkeys(order[:count], "too large an error")
        if not forms:
            warnings.warn(f"no layer can be quantised within max_error={max_error}, so all are in float", stacklevel=2)

    seconds = None
    if timing and exact and program:
        before, after = median_seconds([exact, program], checks[0])
        seconds = before, after
    size = _size_on_disk(Path(model)) if isinstance(model, str | os.PathLike) else original.size
    result.save(path)
    return Report((size, _size_on_disk(path)), error, seconds, forms, reasons, first_error, alone)


def _destination(destination: Any, model: Any) -> Path:
    """Checked first, so that a slip does not cost a calibration."""
    if not isinstance(destination, str | os.PathLike) or (path := Path(destination)).suffix.lower() != ".onnx":
        raise UnsupportedError(f"a quantised model is an ONNX file, not {destination}; end the name with .onnx")
    if not path.parent.is_dir():
        raise UnsupportedError(f"{path} cannot be written; make the folder {path.parent} first")
    if isinstance(model, str | os.PathLike) and os.path.exists(model) and path.exists() and path.samefile(model):
        raise UnsupportedError(f"{path} is the float model, which would be lost; choose another name")
    return path


def _samples(given: Any, name: str) -> list[Feeds]:
    if given is None:
        return []
    samples: list[Feeds] = []
    for feeds in given if isinstance(given, Iterable) and not isinstance(given, Mapping) else [given]:
        if not isinstance(feeds, Mapping):
            raise FeedError(f"{name} holds a {type(feeds).__name__}; give a dict of inputs by name for each run")
        samples.append(dict(feeds) if isinstance(given, list | tuple) else deepcopy(dict(feeds)))  # It may be refilled.
    if not samples:
        raise FeedError(f"{name} is empty; give a dict of inputs by name for each run")
    return samples


def _reasons_for_float(model: Model, settings: Settings) -> dict[str, str]:
    nodes = {node.name for graph in graphs_in(model.proto.graph) for node in graph.node}
    for name in sorted(settings.exclude - nodes):
        raise unknown_name("node", name, sorted(nodes))
    layers = all_layers(model)
    reasons = {layer.name: reason for layer in layers if (reason := reason_for_float(layer, settings))}
    if len(reasons) == len(layers):
        found = "; ".join(sorted(set(reasons.values()))) or "none has constant float32 weights"
        raise UnsupportedError(
            f"no MatMul, Gemm, Conv or Gather of the model can be quantised ({found}); "
            "start from a float32 model, or run this one as it is"
        )
    return reasons


def _size_on_disk(path: Path) -> int:
    files = [path, *(path.parent / name for name in external_files(path))]
    return sum(file.stat().st_size for file in files if file.exists())
