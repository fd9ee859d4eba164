"""An observer of the compiler that keeps what `ferrule inspect` shows."""

from __future__ import annotations

from dataclasses import dataclass, field

from ferrule.compiler.request import Observer
from ferrule.ir.sizes import Facts, knowing, known_facts
from ferrule.lower.control import Region
from ferrule.lower.printing import plan_text, verify
from ferrule.lower.steps import InPlaceKernel, Kernel, Plan, Pointwise, Step
from ferrule.lower.views import Buffer
from ferrule.passes import attention, norms, weights
from ferrule.passes.gelu import recognize_gelu
from ferrule.rewrite import Refusal, rewrite

# The rules that make one op of several. What the others decline is no lost fusion.
_FUSING_RULES = (*norms.RULES, recognize_gelu, *attention.RULES, *weights.RULES)


@dataclass(frozen=True)
class RecordedStep:
    """`sources` are the steps whose results it reads, and `apart` says why it is no epilogue of theirs."""

    kernel: Kernel
    facts: Facts
    sources: tuple[int, ...]
    apart: str


@dataclass
class Part:
    """What was compiled at once: the model, or a graph behind one of its host calls."""

    specialized: str
    rewritten: str = ""
    plan: str = ""
    ops: list[str] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    # The number of its first step, and all of them.
    first: int = 0
    steps: list[RecordedStep] = field(default_factory=list)


class Recorder(Observer):
    """Steps are numbered in the order in which they are compiled."""

    def __init__(self) -> None:
        self.parts: dict[int, Part] = {}
        self.steps: list[RecordedStep] = []
        self.current = Part("")

    def specialized(self, region: Region) -> None:
        self.current = Part(_text(region), first=len(self.steps))

    def rewritten(self, region: Region) -> None:
        self.current.rewritten = _text(region)
        for each in region.nested():
            self.current.ops += [node.op.name for node in each.graph.nodes()]
            with knowing(each.constraints):
                rewrite(each.graph.copy(), _FUSING_RULES, self.current.refusals)

    def planned(self, plan: Plan) -> None:
        verify(plan)
        self.current.plan, self.current.steps = plan_text(plan), _steps(plan, self.current.first)

    def built(self, part: int) -> None:
        self.parts[part] = self.current
        self.steps += self.current.steps


def _text(region: Region) -> str:
    return "\n\n".join(str(each.graph) for each in region.nested())


def _steps(plan: Plan, first: int) -> list[RecordedStep]:
    kernels = {step: step.action for step in plan.steps if isinstance(step.action, Kernel)}
    numbers = {step: number for number, step in enumerate(kernels, first)}
    writers: dict[Buffer, list[Step]] = {}
    readers: dict[Buffer, list[Step]] = {}
    reads: dict[Step, list[Buffer]] = {}
    for step, kernel in kernels.items():
        for buffer in dict.fromkeys(step.buffers):
            # A kernel may have more results than its store, and whoever first mentions a buffer fills it.
            is_new = buffer.kind in ("temporary", "output") and buffer not in writers
            if is_new or buffer is kernel.store.view.address.buffer:
                writers.setdefault(buffer, []).append(step)
            if buffer in writers and step.buffers.count(buffer) > (step in writers[buffer]):
                readers.setdefault(buffer, []).append(step)
                reads.setdefault(step, []).append(buffer)
    recorded = []
    for step, kernel in kernels.items():
        read, number = reads.get(step, []), numbers[step]
        sources = {numbers[writer] for buffer in read for writer in writers[buffer] if numbers[writer] < number}
        reasons = dict.fromkeys(_why_apart(buffer, writers[buffer], readers[buffer], numbers) for buffer in read)
        apart = "; ".join(reasons) if isinstance(kernel, Pointwise) else ""
        recorded.append(RecordedStep(kernel, known_facts(), tuple(sorted(sources)), apart))
    return recorded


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
