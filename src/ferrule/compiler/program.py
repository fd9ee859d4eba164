"""A graph made ready to run on one device."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ferrule.backends.device import Accelerator, Device, Trace, compiling, on_host
from ferrule.backends.reference import interpret
from ferrule.compiler.feeds import as_argument, check_shapes, missing_inputs, unknown_name
from ferrule.compiler.pending import PendingRun
from ferrule.compiler.plan_cache import CachedStage
from ferrule.compiler.source import Source
from ferrule.compiler.stage import Stage, StopTest, Workshop, copied
from ferrule.errors import FeedError, GraphError, LimitError, UnsupportedError
from ferrule.ir import Graph, Output, Parameter, TensorType
from ferrule.ir.graph import bind_symbols
from ferrule.ir.sizes import Size, Symbol, as_symbol, symbols_in
from ferrule.ops.sources import Constant

DEVICES = ("cpu", "opencl", "cuda", "reference")
# Stand-ins for a size that `shapes` leaves open, tried in turn until the model accepts one.
EXAMPLE_SIZES = (64, 256, 2)

Shapes = Mapping[str, Sequence[int | str]]


@dataclass(frozen=True)
class Options:
    # A name, or a pyopencl queue.
    device: Any = "cpu"
    threads: int | None = None
    precision: str = "full"

    def __post_init__(self) -> None:
        if self.family not in DEVICES:
            raise UnsupportedError(f"there is no device {self.device!r}; choose from {', '.join(DEVICES)}")
        if self.precision not in ("full", "half"):
            raise UnsupportedError(f"there is no precision {self.precision!r}; choose 'full' or 'half'")
        if self.threads is not None and (not isinstance(self.threads, int | np.integer) or self.threads < 1):
            raise UnsupportedError(f"threads={self.threads!r} is not possible; give 1 or more, or None for every core")

    @property
    def family(self) -> str | None:
        """The device's name without its number."""
        if isinstance(self.device, str):
            return re.sub(r"^(opencl|cuda):[0-9]{1,4}\Z", r"\1", self.device)
        return "opencl" if isinstance(self.device, getattr(sys.modules.get("pyopencl"), "CommandQueue", ())) else None

    def open_device(self) -> Device:
        """Imports late, so that importing ferrule loads no LLVM, and under the lock, so that no fork cuts one short."""
        with compiling():
            if self.family == "opencl":
                from ferrule.backends.gpu.opencl.driver import open_opencl

                return open_opencl(self.device, half=self.precision == "half")
            if self.family == "cuda":
                from ferrule.backends.gpu.cuda import open_cuda

                return open_cuda(self)
            from ferrule.backends.cpu import Cpu

            return Cpu(self.threads, half=self.precision == "half")


@dataclass(frozen=True)
class _Route:
    """How to run when a certain set of inputs is fed: what each must be, and what takes them."""

    inputs: list[tuple[str, Any, Any]]
    run: Callable[[Sequence[Any], StopTest], list[Any]]
    stage: Stage | None


class Program:
    """Made by `ferrule.compile`. Machine code is generated on the first run, and again only as new sizes need it.

    Any number of threads may run one program at once. It pickles as its graph and options, and on the CPU
    it survives `fork`.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._output_names = source.output_names
        self._workshop = None if options.device == "reference" else Workshop(options.open_device())
        device = self._workshop and self._workshop.device
        self._memory = device if isinstance(device, Accelerator) else None
        self._routes: dict[tuple[str, ...], _Route] = {}
        self._routes_by_set: dict[frozenset[str], _Route] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._options.device, str):
            raise UnsupportedError("a program on your own queue cannot be pickled; compile it for 'opencl' instead")
        return type(self), (self._source, self._options)

    @property
    def host_ops(self) -> list[str]:
        """The nodes that run in NumPy and not in generated code, among what has been compiled so far."""
        return list(self._workshop.host_ops) if self._workshop else []

    @property
    def compilations(self) -> int:
        """How many times machine code has been built: once for each variant of each stage."""
        return self._workshop.compilations if self._workshop else 0

    @property
    def state(self) -> dict[str, Any]:
        """A copy of what `state=` keeps, by input name. Feeding it to a run takes the program back to this point."""
        return {}

    def reset(self) -> None:
        """Start the state afresh, as zeros. An open axis has size 0 if it grows, and else size 1."""

    def run(self, feeds: Mapping[str, Any], should_stop: StopTest = None) -> dict[str, Any]:
        """New arrays by output name. `should_stop` is polled between stages and trips of a loop."""
        results = self._launch(feeds, should_stop)
        return results if self._memory is None else {name: on_host(value) for name, value in results.items()}

    def start(self, feeds: Mapping[str, Any]) -> PendingRun:
        """Enqueue a run on a GPU and return without waiting for it. Any other device has finished by then."""
        return PendingRun(self._launch(feeds, None), self._memory)

    def _argument(self, name: str, type: Any, value: Any) -> Any:
        return as_argument(name, type, (self._memory and self._memory.adopt(name, value)) or value)

    def _launch(self, feeds: Mapping[str, Any], should_stop: StopTest) -> dict[str, Any]:
        route = self._route(feeds)
        arguments = []
        for name, type, dtype in route.inputs:
            value = feeds[name]
            ready = value.__class__ is np.ndarray and value.dtype is dtype
            if not (ready and (flags := value.flags).c_contiguous and flags.aligned):
                value = self._argument(name, type, value)
            arguments.append(value)
        try:
            return dict(zip(self._output_names, route.run(arguments, should_stop), strict=True))
        except LimitError:
            raise
        except MemoryError as error:
            raise LimitError(f"the run needs more memory than there is; check the inputs' sizes. {error}") from None

    def _trace(self, feeds: Mapping[str, Any]) -> Trace:
        """Run once, and return the steps that ran."""
        route = self._route(feeds)
        if route.stage is None:
            raise UnsupportedError("only generated code can be profiled; use the cpu device and feed every input")
        trace: Trace = []
        route.stage.run([self._argument(name, type, feeds[name]) for name, type, _ in route.inputs], None, trace)
        return trace

    def _route(self, feeds: Mapping[str, Any]) -> _Route:
        if feeds.__class__ is not dict and not isinstance(feeds, Mapping):
            raise FeedError(f"feeds must be a dict of arrays by input name, not {type(feeds).__name__}")
        route = self._routes.get(names := tuple(feeds))
        if route is None:
            route = self._routes_by_set.get(frozenset(names)) or self._new_route(names)
            self._routes[names] = route = self._routes_by_set.setdefault(frozenset(names), route)
        return route

    def _new_route(self, names: Sequence[str]) -> _Route:
        source = self._source
        for name in names:
            if name not in source.inputs:
                raise unknown_name("input", name, source.inputs)
        absent = {name: value for name, value in source.inputs.items() if name not in names}
        stored = [name for name, value in absent.items() if getattr(value.op, "default", None) is not None]
        optional = [name for name, value in absent.items() if getattr(value.type, "kind", None) == "optional"]
        if missing := [name for name in absent if name not in stored and name not in optional]:
            raise missing_inputs(missing)
        if stored:
            source = source.derived(f"constants {stored}", partial(with_constants, names=stored))
        fed = [(name, value.type) for name, value in source.inputs.items() if name not in optional]
        inputs = [(name, type, type.dtype if isinstance(type, TensorType) else None) for name, type in fed]
        run: Callable[[Sequence[Any], StopTest], list[Any]]
        if self._workshop is None:
            stage, run = None, partial(_interpret, source.open())
        else:
            stage = CachedStage(self._workshop, source) if source.key else Stage.of(self._workshop, source.open())
            stage.varying.update(self._varying_symbols(source))
            stage.check, run = partial(check_shapes, source.inputs), stage.run
        if optional:
            run = partial(_with_empty_optionals, run, [name in optional for name in source.inputs])
        return _Route(inputs, run, None if optional else stage)

    def _varying_symbols(self, source: Source) -> Iterable[Symbol]:
        """Sizes of the inputs that are sure to change, so that no variant is specialised to them."""
        return ()

    def _prepare(self, shapes: Shapes) -> None:
        """Compile the first stage for these shapes without running it."""
        for name in shapes:
            if name not in self._source.inputs:
                raise unknown_name("input", name, self._source.inputs)
        wanted: dict[str, Sequence[Any]] = {}
        for name, value in self._source.inputs.items():
            if name in shapes or getattr(value.op, "default", None) is None:
                if name not in shapes and not value.partial_shape.is_static:
                    raise FeedError(f"input {name!r} is {value.type}, so `shapes` must give its shape too")
                wanted[name] = shapes.get(name) or (() if name in shapes else value.shape)
        stage = self._route(wanted).stage
        if stage is None:
            return
        for value, shape in zip(stage.inputs, (wanted[name] for name, _, _ in self._route(wanted).inputs), strict=True):
            if isinstance(value.type, TensorType):
                symbols = [
                    as_symbol(size) for size, given in zip(value.shape, shape, strict=False) if type(given) is str
                ]
                stage.varying.update(filter(None, symbols))
        for size in EXAMPLE_SIZES:
            arguments = [
                np.broadcast_to(np.ones((), type.dtype), [size if isinstance(n, str) else n for n in wanted[name]])
                for name, type, _ in self._route(wanted).inputs
            ]
            try:
                stage.binding(arguments)
                return
            except GraphError:
                # A stand-in for a setting's value proves nothing about the model, so that waits for the first run.
                if stage.pinned:
                    return
                if size == EXAMPLE_SIZES[-1]:
                    raise


def _interpret(graph: Graph, arguments: Sequence[Any], should_stop: StopTest) -> list[Any]:
    check_shapes(graph.inputs, arguments)
    return [copied(value) for value in interpret(graph, arguments)]


def _with_empty_optionals(
    run: Callable[[Sequence[Any], StopTest], list[Any]], empty: list[bool], arguments: Sequence[Any], stop: StopTest
) -> list[Any]:
    given = iter(arguments)
    return run([None if is_empty else next(given) for is_empty in empty], stop)


def with_constants(graph: Graph, names: Sequence[str]) -> Graph:
    sizes: dict[Symbol, Size] = {}
    for name in names:
        value = graph.inputs.pop(name)
        assert isinstance(value.op, Parameter) and value.op.default is not None
        constant: Output = Constant(value.op.default)()
        if value.type == constant.type:
            for consumer in value.consumers:
                consumer.node.connect(consumer.index, constant)
        else:
            bind_symbols(value.type, constant.type, sizes)
            value.replace(constant)
    # Ops may mention an open size that only those inputs had, and no feed will give it a value now.
    fed = symbols_in(size for v in graph.inputs.values() if isinstance(v.type, TensorType) for size in v.shape)
    if not (sizes := {symbol: size for symbol, size in sizes.items() if symbol not in fed}):
        return graph
    for node in graph.nodes():
        if not node.op.symbols.isdisjoint(sizes):
            node.op = node.op.with_sizes(sizes, {})
    return graph.copy()


def with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    """A graph of the same nodes, whose outputs are the named values."""
    values = graph.values()
    for name in names:
        if name not in values:
            raise unknown_name("value", name, values)
    return Graph(graph.inputs.values(), {name: values[name] for name in names}, graph.name, graph.metadata)
