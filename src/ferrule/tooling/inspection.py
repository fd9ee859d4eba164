"""What a model holds, and what the compiler makes of it. Reports are plain data, ready for JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu.codegen import Generator
from ferrule.compiler.options import Options
from ferrule.compiler.program import Program
from ferrule.compiler.source import Source
from ferrule.errors import UnsupportedError
from ferrule.formats.variables import kind_of, stored_array
from ferrule.ir import Graph, Node, Parameter, TensorType, Type
from ferrule.ir.graph import Result
from ferrule.ir.sizes import Size, Symbol, as_symbol, knowing, substitute
from ferrule.ir.types import type_of
from ferrule.llvm import jit
from ferrule.llvm.target import current_target
from ferrule.ops.composite import Composite
from ferrule.ops.opaque import Control
from ferrule.ops.sources import Constant
from ferrule.runtime.values import is_array
from ferrule.tooling.profile import profile
from ferrule.tooling.recorder import Recorder

Report = dict[str, Any]
STAGES = ("imported", "specialized", "rewritten", "plan")


def regions_of(node: Node) -> tuple[Graph, ...]:
    return node.op.regions if isinstance(node.op, Control) else ()


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes():
        yield node
        for region in regions_of(node):
            yield from all_nodes(region)


def is_computed(node: Node) -> bool:
    return not isinstance(node.op, Parameter | Constant | Result)


def labeled(graph: Graph) -> Graph:
    """A copy in which every node has a label, which those built in Python or by a rule may lack."""
    copy = graph.copy()
    for number, node in enumerate(copy.nodes()):
        if not node.origins and is_computed(node):
            names = node.tensors[0].names
            node.origins = (f'{node.op.name} "{names[0]}"' if names else f"{node.op.name} (node {number})",)
    return copy


def op_in(label: str) -> str:
    """A label starts with the op's name in the user's file."""
    return label.split(" ")[0]


def shown(type: Type, known: Mapping[Symbol, Size] | None = None) -> str:
    """With "?" for a size that is computed from others, since its formula can fill lines."""
    if not isinstance(type, TensorType):
        return str(type)
    shape = [substitute(size, known) for size in type.shape] if known else type.shape
    sizes = [str(size) if isinstance(size, int) or as_symbol(size) else "?" for size in shape]
    return f"{type.dtype.name}[{', '.join(sizes)}]"


def _counted(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())


def summarize(graph: Graph) -> Report:
    """All that is known without compiling."""
    nodes = list(all_nodes(graph))
    stored = [(stored_array(node.output()), node) for node in nodes if isinstance(node.op, Parameter | Constant)]
    arrays = {id(array): (array, kind_of(node.output())) for array, node in stored if array is not None}.values()
    by_type: Counter[str] = Counter()
    for array, _ in arrays:
        by_type[array.dtype.name] += array.size
    labels = dict.fromkeys(node.origins[0] if node.origins else node for node in nodes if is_computed(node))
    return {
        "name": graph.name,
        "inputs": [
            {"name": name, "type": shown(value.type), "kind": kind_of(value), "stored": stored_array(value) is not None}
            for name, value in graph.inputs.items()
        ],
        "outputs": [{"name": name, "type": shown(value.type)} for name, value in graph.outputs.items()],
        "ops": _counted(op_in(label) if isinstance(label, str) else label.op.name for label in labels),
        "parameters": {
            "count": by_type.total(),
            "bytes": sum(array.nbytes for array, _ in arrays),
            "trainable": sum(array.size for array, kind in arrays if kind == "trainable"),
            "by_type": dict(by_type.most_common()),
        },
    }


def graph_text(graph: Graph, title: str = "") -> str:
    """The graph, and then each of its regions."""
    texts = [f"{title}{graph}"]
    for node in graph.nodes():
        texts += [graph_text(region, f"region {n} of {node}: ") for n, region in enumerate(regions_of(node))]
    return "\n\n".join(texts)


@dataclass(frozen=True)
class Compiled:
    report: Report
    recorder: Recorder

    def stage_text(self, stage: str) -> str:
        return "\n\n".join(f"part {number}: {getattr(part, stage)}" for number, part in self.recorder.parts.items())

    def llvm(self, number: int) -> list[str]:
        """The IR of a step's kernel, and then of the functions that it calls."""
        if number >= (count := len(steps := self.recorder.steps)):
            raise UnsupportedError(f"step {number} is not among the {count} compiled ones; --steps lists them")
        with knowing(steps[number].facts):
            return Generator(current_target()).launch(steps[number].kernel).functions

    def assembly(self, number: int) -> str:
        return "\n".join(jit.assembly(text, current_target()) for text in self.llvm(number))


def compile_and_measure(
    graph: Graph, feeds: Mapping[str, Any], options: Options, seconds: float, fixes_sizes: bool = False
) -> Compiled:
    """Compile without the model cache, and time each step on `feeds`."""
    program = Program(Source.of(graph.copy()), options)
    assert program.compiler is not None
    program.compiler.observer = recorder = Recorder()
    shapes = {name: value.shape for name, value in feeds.items() if is_array(value)}
    program.prepare(shapes if fixes_sizes else None).run(feeds)
    steps: dict[int, Report] = {}
    host_numbers = iter(range(len(recorder.steps), 1 << 62))
    for timing in profile(program, feeds, seconds)[0]:
        work = timing.work
        number = next(host_numbers) if work.part is None else recorder.parts[work.part].first + work.number
        watched = None if work.part is None else recorder.steps[number]
        about = {
            "number": number,
            "part": work.part,
            "kernel": work.kernel,
            "shape": list(work.shape),
            "nodes": list(work.origins),
            "reads": list(watched.sources) if watched else [],
            "unfused": watched.apart if watched else "",
        }
        # A step whose sizes change from trip to trip is timed once for each.
        step = steps.setdefault(number, about | {"runs": 0, "flops": 0, "seconds": 0.0})
        step["runs"] += timing.count
        step["flops"] += work.operations * timing.count
        step["seconds"] += timing.seconds
    declined: dict[tuple[str, str], list[str]] = {}
    for refusal in (refusal for part in recorder.parts.values() for refusal in part.refusals):
        declined.setdefault((refusal.rule, refusal.reason), []).append(refusal.node)
    composites = {kind.__name__ for kind in Composite.__subclasses__()}
    report = {
        "fed": {name: str(type_of(value)) for name, value in feeds.items()},
        "flops": sum(step["flops"] for step in steps.values()),
        "seconds": sum(step["seconds"] for step in steps.values()),
        "steps": list(steps.values()),
        "composites": _counted(name for part in recorder.parts.values() for name in part.ops if name in composites),
        "declined": [{"rule": rule, "reason": reason, "nodes": nodes} for (rule, reason), nodes in declined.items()],
        "host_ops": program.host_ops,
    }
    return Compiled(report, recorder)
