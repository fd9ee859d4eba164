"""The CPU as a device. All that compiles is imported late, since a start from the cache needs none of it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from ferrule.backends.device import Progress
from ferrule.backends.tuning import Tuning
from ferrule.llvm.target import Target, current_target
from ferrule.runtime.abi import MAX_THREADS
from ferrule.runtime.artifact import Artifact
from ferrule.runtime.cpu import CpuExecutable, GuardedExecutable
from ferrule.runtime.system import (
    instruction_sets,
    may_use_matrix_registers,
    processor_name,
    second_level_cache,
    usable_cores,
)

if TYPE_CHECKING:
    from ferrule.ir import Graph, Node, Output
    from ferrule.lower.control import Region
    from ferrule.lower.steps import Plan
    from ferrule.ops.opaque import Host

USUAL_CACHE_BYTES = 1 << 20


class Cpu:
    def __init__(self, threads: int | None, half: bool) -> None:
        self.half, self.threads = half, min(int(threads or usable_cores()), MAX_THREADS)
        self.is_guarded = os.environ.get("FERRULE_GUARD") == "1"
        self.winograd = os.environ.get("FERRULE_WINOGRAD") != "0"
        self.target_name = os.environ.get("FERRULE_TARGET", "")
        instructions = (not self.target_name and instruction_sets()) or repr(self.target)
        self.may_use_amx = os.environ.get("FERRULE_AMX") != "0" and "amx" in instructions and may_use_matrix_registers()
        self.tuning = Tuning(f"{processor_name()} {self.target_name}".strip() or "CPU")
        # Cache sizes are no part of it. They decide only speed, and an artifact should serve a whole fleet.
        tuned = sorted(self.tuning.chosen.items())
        self.identity = repr((instructions, half, self.winograd, self.may_use_amx, self.is_guarded, tuned))

    @cached_property
    def cache_bytes(self) -> int:
        """A core's share of the second-level cache."""
        return min(max(second_level_cache() or USUAL_CACHE_BYTES, 256 << 10), 4 << 20)

    @cached_property
    def target(self) -> Target:
        return current_target(self.target_name)

    @cached_property
    def has_amx(self) -> bool:
        if self.target.emulated:
            return self.target.name == "amx-shaped"
        if not self.may_use_amx or not all(map(self.target.has, ("amx-tile", "amx-int8", "amx-bf16"))):
            return False
        from ferrule.backends.cpu.kernels.gemm.amx import gives_right_answers

        if not (is_right := gives_right_answers(self.target)):
            warnings.warn("this processor's matrix unit failed its check, so ferrule does without it", stacklevel=1)
        return is_right

    def supports(self, node: Node) -> bool:
        from ferrule.lower.support import supports

        return supports(node)

    def expansion(self, op: Host, inputs: Sequence[Output]) -> Callable[..., Sequence[Output]] | None:
        from ferrule.backends.cpu.routines.table import expansion

        return expansion(op, inputs)

    def rewrite(self, graph: Graph) -> None:
        from ferrule.backends.cpu.planning import run_passes

        run_passes(graph, self)

    def lower(self, region: Region) -> Plan:
        from ferrule.backends.cpu.planning import plan

        return plan(region, self)

    def emit(self, plan: Plan, progress: Progress) -> Artifact:
        from ferrule.backends.cpu.codegen import emit

        return emit(plan, self.target, self.is_guarded, progress)

    def load(self, artifact: Artifact) -> CpuExecutable:
        products = [step.kernel for step in artifact.steps if "Gemm" in step.kernel or "Winograd" in step.kernel]
        if self.half and products and not any(" half" in kernel for kernel in products):
            reason = "this processor lacks bfloat16 products, or no layer of this graph would gain from them"
            warnings.warn(f'precision="half" changes nothing here: {reason}', stacklevel=1)
        return (GuardedExecutable if self.is_guarded else CpuExecutable)(artifact, self.threads)
