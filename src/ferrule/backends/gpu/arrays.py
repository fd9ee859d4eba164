"""Tensors in device memory, and the errors that the work behind them may yet report."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ferrule.backends.gpu.driver import Driver, Memory, Rows
from ferrule.backends.gpu.emitter import REPORT
from ferrule.ir import Array, DType
from ferrule.ir.sizes import fixed
from ferrule.runtime.artifact import StepRecord
from ferrule.runtime.executable import step_error
from ferrule.runtime.values import DeviceArray

REPORT_BYTES = fixed(REPORT.buffer.count) * REPORT.dtype.itemsize


class Reports:
    """Where the launches of one run say that they met a bad value."""

    def __init__(self, driver: Driver, steps: Sequence[StepRecord]) -> None:
        self.driver, self.steps = driver, steps
        self.words = np.zeros((len(steps), fixed(REPORT.buffer.count)), REPORT.dtype)
        self.memory, self.is_read = driver.upload(self.words), False

    def check(self, again: bool = False) -> None:
        """Only the first failure counts: any later one may have come of it. Pass `again` if the run is not over."""
        if not self.is_read:
            self.driver.read(self.memory, self.words)
            self.is_read = not again
        for launch in np.flatnonzero(self.words[:, 0])[:1].tolist():
            raise step_error(self.steps[launch], *self.words[launch, 1:].tolist())


class GpuArray(DeviceArray):
    def __init__(
        self, driver: Driver, memory: Memory, shape: tuple[int, ...], dtype: DType, reports: tuple[Reports, ...] = ()
    ) -> None:
        self.driver, self.memory, self.shape, self.dtype, self.reports = driver, memory, shape, dtype, reports

    @staticmethod
    def of(driver: Driver, value: Array | DeviceArray) -> GpuArray:
        if isinstance(value, GpuArray):
            return value
        array = np.asarray(value, order="C")
        return GpuArray(driver, driver.upload(array), array.shape, array.dtype)

    def __copy__(self) -> GpuArray:
        size = math.prod(self.shape) * self.dtype.itemsize
        memory = self.driver.allocate(size)
        if size:
            self.driver.copy(Rows(memory, 0, size), Rows(self.memory, 0, size), size, 1)
        return GpuArray(self.driver, memory, self.shape, self.dtype, self.reports)

    def check(self) -> None:
        for reports in self.reports:
            reports.check()
        self.reports = ()

    def numpy(self) -> Array:
        self.check()
        array = np.empty(self.shape, self.dtype)
        if array.size:
            self.driver.read(self.memory, array)
        return array

    def write_part(self, axis: int, start: int, part: Array | DeviceArray) -> None:
        source, entry = GpuArray.of(self.driver, part), math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
        rows, row_bytes = math.prod(self.shape[:axis]), source.shape[axis] * entry
        if rows and row_bytes:
            target = Rows(self.memory, start * entry, self.shape[axis] * entry)
            self.driver.copy(target, Rows(source.memory, 0, row_bytes), row_bytes, rows)
