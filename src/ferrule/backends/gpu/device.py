"""A GPU's part of the pipeline, over any driver."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import numpy as np

from ferrule.backends.device import Accelerator, LowerAgain, Progress
from ferrule.backends.gpu.arrays import GpuArray
from ferrule.backends.gpu.codegen import TEMPLATES, Generator
from ferrule.backends.gpu.driver import Driver, GroupTooLarge
from ferrule.backends.gpu.executable import GpuContext, GpuExecutable
from ferrule.backends.gpu.rules.table import RULES
from ferrule.backends.gpu.table import write_table
from ferrule.backends.tuning import Tuning
from ferrule.cache import digest
from ferrule.errors import UnsupportedError
from ferrule.ir import Array, Graph, Node, Result
from ferrule.ir.types import FLOAT64, NATIVE_TYPES
from ferrule.llvm.target import host_target
from ferrule.lower.control import Region
from ferrule.lower.regions import lower
from ferrule.lower.steps import Plan
from ferrule.lower.support import supports
from ferrule.passes import decompose, optimize
from ferrule.passes.folding import folding, is_dequantized
from ferrule.passes.integer_gemm import integer_product, quantized_product
from ferrule.passes.requantize import requantize_in_one_step
from ferrule.rewrite import rewrite
from ferrule.runtime.artifact import Artifact
from ferrule.runtime.system import instruction_sets
from ferrule.runtime.values import DeviceArray


class Gpu(Accelerator):
    """A device may add kernels of its own to `rules` and `templates`."""

    def __init__(self, driver: Driver, half: bool) -> None:
        self.driver, self.half, self.target = driver, half, driver.target
        self.rounds_each_op = False
        self.rules, self.templates = dict(RULES), dict(TEMPLATES)
        self.context = GpuContext(driver, os.environ.get("FERRULE_GUARD") == "1")
        self.tuning = Tuning(driver.name)
        tuned, host = digest(repr(sorted(self.tuning.chosen.items()))), instruction_sets() or host_target()
        self.identity = repr((driver.name, self.target, half, tuned, host, self.context.is_guarded))

    def supports(self, node: Node) -> bool:
        """Even float32 models use float64, as for a Resize's positions, so the host stands in where it is missing."""
        return supports(node) and not self._lacks_float64(node)

    def _lacks_float64(self, node: Node) -> bool:
        return not self.target.has_float64 and any(x.type.dtype == FLOAT64 for x in (*node.sources, *node.outputs))

    def expansion(self, op: object, inputs: object) -> None:
        """Scripts are compiled only for CPUs."""

    def rewrite(self, graph: Graph) -> None:
        optimize(graph, widen=not self.rounds_each_op)
        rewrite(
            graph,
            [integer_product, quantized_product(lambda _: False), folding(is_dequantized), requantize_in_one_step],
        )
        decompose(graph, keep=lambda node: type(node.op) in self.rules)
        for node in graph.nodes():
            if node.sources and not node.op.opaque and self._lacks_float64(node) and not isinstance(node.op, Result):
                lack = f"it needs float64, which {self.target.processor} lacks (cl_khr_fp64)"
                raise UnsupportedError(f"{node}: {lack}; use the cpu device")

    def lower(self, region: Region) -> Plan:
        return lower(region, self.rules, self)

    def emit(self, plan: Plan, progress: Progress) -> Artifact:
        generator = Generator(self.target, self.driver.builder, self.templates, self.tuning)
        artifact = write_table(plan, self.context.is_guarded, generator)
        progress(0, len(artifact.sources))
        try:
            self.context.load(artifact)
        except GroupTooLarge as error:
            self.target = replace(self.target, max_group=error.limit)
            raise LowerAgain from None
        return artifact

    def load(self, artifact: Artifact) -> GpuExecutable:
        return GpuExecutable(artifact, self.context)

    def upload(self, value: Array | DeviceArray) -> GpuArray:
        return GpuArray.of(self.driver, value)

    def adopt(self, name: str, value: Any) -> GpuArray | None:
        content = self.driver.adopt(name, value)
        return None if content is None else GpuArray(self.driver, *content)

    def exported(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray | GpuArray) or value.dtype not in NATIVE_TYPES:
            return value
        array = self.upload(value)
        return self.driver.export(array.memory, array.shape, array.dtype)

    def finish(self) -> None:
        self.driver.finish()
