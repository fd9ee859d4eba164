"""A CPU device that keeps what the compiler made on the way, for `ferrule inspect`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ferrule.backends.cpu import Cpu
from ferrule.backends.cpu.codegen import TEMPLATES, Generator, Launch
from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.executable import CpuExecutable
from ferrule.backends.device import Device, StepInfo, compiling
from ferrule.compiler.program import Options
from ferrule.ir import Graph
from ferrule.llvm import jit
from ferrule.lower.steps import InPlaceKernel, Kernel, Plan, Pointwise, Repeat, Step
from ferrule.lower.views import Buffer
from ferrule.passes import attention, norms, weights
from ferrule.passes.gelu import recognize_gelu
from ferrule.rewrite import Refusal, rewrite

# The rules that make one op of several. What the others decline is no lost fusion.
_FUSING_RULES = (*norms.RULES, recognize_gelu, *attention.RULES, *weights.RULES)


@dataclass(frozen=True)
class NumberedStep(StepInfo):
    number: int


@dataclass(frozen=True)
class Watched:
    """A step. `sources` are the steps whose results it reads, and `apart` says why it is no epilogue of theirs."""

    part: int
    sources: tuple[int, ...]
    apart: str


@dataclass(frozen=True)
class Part:
    """What was compiled at once: a stage of the model, or a region. Its graphs are kept as text."""

    specialized: str
    rewritten: str
    ops: list[str]
    refusals: list[Refusal]


class _Listing(Generator):
    def __init__(self, cpu: Cpu) -> None:
        super().__init__(cpu.target)
        self.functions: list[str] = []

    def _compile(self, kernel: Kernel) -> Launch:
        emitter = CpuEmitter(self.target)
        TEMPLATES[type(kernel)](kernel, emitter)
        self.functions = [emitter.builder.text(), *dict.fromkeys(x for x in emitter.arguments if isinstance(x, str))]
        return super()._compile(kernel)


class WatchedCpu(Cpu):
    """Steps are numbered in the order in which they are compiled. The IR of the step `listed` is kept."""

    def __init__(self, threads: int | None, half: bool, listed: int | None) -> None:
        super().__init__(threads, half)
        self.listed = listed
        self.parts: list[Part] = []
        self.steps: list[Watched] = []
        self.listing = _Listing(self)

    def build(self, graph: Graph) -> CpuExecutable:
        first = len(self.steps)
        executable = super().build(graph)
        work = executable.table.work
        work[:] = [NumberedStep(**vars(each), number=number) for number, each in enumerate(work, first)]
        return executable

    def plan(self, graph: Graph) -> Plan:
        specialized, refusals = str(graph), list[Refusal]()
        plan = super().plan(graph)
        self._note_steps(plan)
        rewrite(graph.copy(), _FUSING_RULES, refusals)
        self.parts.append(Part(specialized, str(graph), [node.op.name for node in graph.nodes()], refusals))
        return plan

    def _note_steps(self, plan: Plan) -> None:
        kernels = {step: step.action for step in plan.steps if isinstance(step.action, Kernel)}
        numbers = {step: number for number, step in enumerate(kernels, len(self.steps))}
        loops = [step.action for step in plan.steps if isinstance(step.action, Repeat)]
        behind = {cursor: start.buffer for loop in loops for cursor, start, _ in loop.cursors}
        writers: dict[Buffer, list[Step]] = {}
        readers: dict[Buffer, list[Step]] = {}
        reads: dict[Step, list[Buffer]] = {}
        for step, kernel in kernels.items():
            for buffer in dict.fromkeys(step.buffers):
                whole = behind.get(buffer, buffer)
                # A kernel may have more results than its store, and whoever first mentions a buffer fills it.
                is_new = whole.kind in ("temporary", "output") and whole not in writers
                if is_new or buffer is kernel.store.view.address.buffer:
                    writers.setdefault(whole, []).append(step)
                elif whole in writers:
                    readers.setdefault(whole, []).append(step)
                    reads.setdefault(step, []).append(whole)
        for step, kernel in kernels.items():
            read, number = reads.get(step, []), numbers[step]
            sources = {numbers[writer] for buffer in read for writer in writers[buffer] if numbers[writer] < number}
            reasons = dict.fromkeys(_why_apart(buffer, writers[buffer], readers[buffer], numbers) for buffer in read)
            apart = "; ".join(reasons) if isinstance(kernel, Pointwise) else ""
            self.steps.append(Watched(len(self.parts), tuple(sorted(sources)), apart))
            if number == self.listed:
                self.listing.launch(kernel)

    def assembly(self) -> str:
        """Of the listed step's kernel, and then of the functions that it calls."""
        with compiling():
            return "\n".join(jit.assembly(text, self.target) for text in self.listing.functions)


def _why_apart(buffer: Buffer, writers: list[Step], readers: list[Step], numbers: dict[Step, int]) -> str:
    source = f"step {numbers[writers[0]]}"
    if len(writers) > 1:
        return f"{len(writers)} steps write parts of what it reads"
    if buffer.kind == "output":
        return f"the result of {source} is also an output of its part"
    if len(readers) > 1:
        return f"{len(readers)} steps read the result of {source}"
    if isinstance(writers[0].action, Pointwise):
        return f"{source} stores its result to be read several times, or in another layout"
    if isinstance(writers[0].action, InPlaceKernel):
        return f"{source} changes its result in place"
    return f"it does not read each element of the result of {source} once, in its order"


@dataclass(frozen=True)
class WatchedOptions(Options):
    cpu: Any = field(default=None, compare=False)

    def open_device(self) -> Device:
        return self.cpu
