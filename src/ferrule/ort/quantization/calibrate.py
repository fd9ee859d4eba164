"""Calibration data, and the ranges that it gives."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from enum import Enum
from typing import Any, Self

from ferrule import quantization


class CalibrationMethod(Enum):
    MinMax = 0
    Entropy = 1
    Percentile = 2
    Distribution = 3


class CalibrationDataReader(ABC):
    """Any object with `get_next` counts as one."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return (cls is CalibrationDataReader and callable(getattr(other, "get_next", None))) or NotImplemented

    @abstractmethod
    def get_next(self) -> Mapping[str, Any] | None:
        """The feeds of one run, or None after the last."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Mapping[str, Any]:
        if (feeds := self.get_next()) is None:
            raise StopIteration
        return feeds


class CalibraterBase:
    """Keeps the samples of one reader or several, and finds the ranges over all of them."""

    def __init__(self, model: Any, settings: quantization.Settings) -> None:
        self._model, self._settings = model, settings
        self._samples: list[Mapping[str, Any]] = []

    def set_execution_providers(self, execution_providers: Sequence[Any] = ()) -> None:
        """Ranges do not depend on the device, so calibration always uses the CPU."""

    def collect_data(self, data_reader: CalibrationDataReader) -> None:
        while feeds := data_reader.get_next():
            self._samples.append(deepcopy(dict(feeds)))  # A reader may fill the same arrays again.

    def clear_collected_data(self) -> None:
        self._samples.clear()

    def compute_data(self) -> dict[str, quantization.Range]:
        return quantization.calibrate(quantization.prepare(self._model), self._samples, self._settings)


def create_calibrator(
    model: Any,
    op_types_to_calibrate: Sequence[str] | None = None,
    augmented_model_path: Any = None,
    calibrate_method: CalibrationMethod = CalibrationMethod.MinMax,
    use_external_data_format: bool = False,
    providers: Sequence[Any] | None = None,
    extra_options: Mapping[str, Any] | None = None,
) -> CalibraterBase:
    """Every layer that can be quantised is calibrated, and no augmented model is written."""
    given = {name: value for name, value in (extra_options or {}).items() if value is not None}
    name = CalibrationMethod(getattr(calibrate_method, "value", calibrate_method)).name
    if name not in ("MinMax", "Percentile"):
        warnings.warn(f"ferrule has no {name} calibration, and minimises the mean squared error instead", stacklevel=2)
    if given.get("moving_average"):
        warnings.warn("ferrule takes the extremes of all samples, and not their moving average", stacklevel=2)
    settings = quantization.Settings(
        "static",
        calibration={"MinMax": "minmax", "Percentile": "percentile"}.get(name, "mse"),
        percentile=given.get("percentile", quantization.Settings.percentile),
        per_channel=given.get("per_channel", True),
    )
    return CalibraterBase(model, settings)
