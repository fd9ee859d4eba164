"""A GPU's table. A record lists slots: the kernel's number, its count of arguments, its groups, and for each
argument a base and an offset.

A base holds the number of the slot that names some memory, or 0 if the argument is a size.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ferrule.backends.gpu.arrays import REPORT_BYTES
from ferrule.backends.gpu.codegen import Generator
from ferrule.backends.gpu.emitter import MAX_POSITIONS, REPORT
from ferrule.backends.gpu.executable import REPORTS
from ferrule.codegen.runner import scheduler_image
from ferrule.codegen.slots import Scope
from ferrule.codegen.table import Code, TableWriter
from ferrule.ir.constraints import Check
from ferrule.ir.sizes import larger
from ferrule.llvm.target import host_target
from ferrule.lower.markers import Read
from ferrule.lower.steps import Kernel, Plan, Step
from ferrule.lower.views import Address
from ferrule.runtime.abi import Opcode
from ferrule.runtime.artifact import Artifact, Port


class _Writer(TableWriter):
    def __init__(self, plan: Plan, is_guarded: bool, generator: Generator) -> None:
        super().__init__(plan, is_guarded)
        self.launches = {step: generator.launch(step.action) for step in plan.steps if isinstance(step.action, Kernel)}
        for step, launch in self.launches.items():
            step.buffers.extend(launch.scratch)
        self.sources: dict[tuple[str, int], int] = {}
        self.reports = 0

    def extra_checks(self, step: Step) -> list[Check]:
        advice = f" positions, and the limit is {MAX_POSITIONS}; split the batch"
        return [
            Check(excess, "limit", ("a kernel would cover ", count, advice))
            for count in (self.launches[step].limited if step in self.launches else ())
            if (excess := larger(count - MAX_POSITIONS, 0)) != 0
        ]

    def kernel(self, step: Step, at: Scope) -> tuple[Any, ...]:
        launch, slots, position = self.launches[step], self.slots, len(self.records)
        can_fail = REPORT in launch.arguments
        self.describe(step, at, launch.sites if can_fail else [], launch.key)
        number = self.sources.setdefault((launch.code.text, launch.code.group), len(self.sources))
        self.records += [slots.number(number), slots.number(len(launch.arguments)), slots.of(launch.groups, at)]
        for argument in launch.arguments:
            if argument == REPORT:
                self.records += [slots.number(REPORTS), slots.number(self.reports * REPORT_BYTES)]
            elif isinstance(argument, Address):
                self.records += self.pointer(argument, at)
            else:
                self.records += [slots.number(0), slots.of(argument, at)]
        self.reports += can_fail
        return Opcode.LAUNCH, position, len(self.records) - position

    def read(self, marker: Read, at: Scope) -> Code:
        targets = [self.slots.symbols[symbol].number for symbol in marker.symbols]
        return [self.event(1, "read", *self.pointer(marker.source, at), targets)]

    def attach(self, port: Port) -> Code:
        return []  # The executable finds the array by the port's slot.


def write_table(plan: Plan, is_guarded: bool, generator: Generator) -> Artifact:
    writer = _Writer(plan, is_guarded, generator)
    return replace(writer.artifact(scheduler_image(host_target())), sources=list(writer.sources))
