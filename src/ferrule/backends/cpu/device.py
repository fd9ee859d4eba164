"""The CPU's part of the pipeline."""

from __future__ import annotations

import os
import warnings

from ferrule.backends.cpu.executable import CpuContext, CpuExecutable
from ferrule.backends.cpu.packing import Weights
from ferrule.backends.cpu.table import StepTable
from ferrule.backends.device import compiling
from ferrule.ir import Graph, Node
from ferrule.llvm import jit
from ferrule.llvm.target import Target, current_target
from ferrule.lower.steps import Plan
from ferrule.lower.support import supports
from ferrule.runtime.arenas import Arenas, WeightSpace
from ferrule.runtime.pool import MAX_THREADS
from ferrule.runtime.system import may_use_matrix_registers, usable_cores


def _can_use_amx(target: Target) -> bool:
    if target.emulated:
        return target.name == "amx-shaped"
    if os.environ.get("FERRULE_AMX") == "0" or not all(map(target.has, ("amx-tile", "amx-int8", "amx-bf16"))):
        return False
    if not may_use_matrix_registers():
        return False
    with compiling():
        from ferrule.backends.cpu.kernels.gemm.amx import gives_right_answers

        if not (is_right := gives_right_answers(target)):
            warnings.warn("this processor's matrix unit failed its check, so ferrule does without it", stacklevel=1)
    return is_right


class Cpu:
    def __init__(self, threads: int | None, half: bool) -> None:
        self.half = half
        self.target = current_target()
        self.threads = min(int(threads or usable_cores()), MAX_THREADS)
        self.weights = Weights()
        self.machine = CpuContext(self.target, self.threads, Arenas(), os.environ.get("FERRULE_GUARD") == "1")
        self.winograd = os.environ.get("FERRULE_WINOGRAD") != "0"
        self.has_amx = _can_use_amx(self.target)
        self.identity = repr((self.target, self.threads, half, self.winograd, self.has_amx))

    def supports(self, node: Node) -> bool:
        return supports(node)

    def plan(self, graph: Graph) -> Plan:
        from ferrule.backends.cpu.planning import plan

        return plan(graph, self)

    def build(self, graph: Graph) -> CpuExecutable:
        from ferrule.backends.cpu.table_writer import write_table

        table = write_table(self.plan(graph), self.target)
        self.weights.space = WeightSpace()  # So that nothing but the table holds on to what was packed for it.
        return CpuExecutable(table, self.machine)

    def restore(self, saved: StepTable) -> CpuExecutable | None:
        is_whole = all(jit.load_cached(key, self.target) for _, key in saved.functions)
        return CpuExecutable(saved, self.machine) if is_whole else None
