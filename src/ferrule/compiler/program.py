"""A graph made ready to run on one device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ferrule.backends.device import Accelerator
from ferrule.compiler.feeds import as_argument, check_arguments, check_shapes, is_ready, missing_inputs, unknown_name
from ferrule.compiler.function import Compiler, Function
from ferrule.compiler.interface import InputType
from ferrule.compiler.options import Options
from ferrule.compiler.pending import PendingRun
from ferrule.compiler.request import Shapes
from ferrule.compiler.source import Source, version_digest
from ferrule.errors import FeedError, LimitError, UnsupportedError
from ferrule.forking import no_fork
from ferrule.runtime.executable import StopTest, Trace
from ferrule.runtime.values import copied, on_host

Runner = Callable[[Sequence[Any], StopTest, Trace | None], list[Any]]


@dataclass(frozen=True)
class _Route:
    """How to run when a certain set of inputs is fed: what each must be, and what takes them."""

    inputs: list[tuple[str, InputType, Any]]
    run: Runner
    function: Function | None


class Program:
    """Made by `ferrule.compile`. Its code serves every size that the model leaves open.

    Any number of threads may run one program at once. It pickles, and on the CPU it survives `fork`.

    `source`, `options`, `compiler`, `accelerator`, `prepare` and `launch` are for the rest of ferrule.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.options = source, options
        self.compiler = None if options.device == "reference" else Compiler(options.open_device(), options.log_level)
        device = self.compiler and self.compiler.device
        self.accelerator = device if isinstance(device, Accelerator) else None
        self._output_names = source.interface.output_names
        self._routes: dict[tuple[str, ...], _Route] = {}
        self._routes_by_set: dict[frozenset[str], _Route] = {}
        self._shapes: Shapes | None = None
        self._runs = 0

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self.options.device, str):
            raise UnsupportedError("a program on your own queue cannot be pickled; compile it for 'opencl' instead")
        code = self.compiler and {self._identity(): self.compiler.all_artifacts()}
        return _unpickled, (type(self), self.source, self.options, self._shapes, code)

    def _identity(self) -> tuple[str, str]:
        assert self.compiler is not None
        return version_digest(), self.compiler.device.identity

    @property
    def host_ops(self) -> list[str]:
        """The nodes that run in NumPy and not in generated code."""
        return list(self.compiler.host_ops) if self.compiler else []

    @property
    def compilations(self) -> int:
        """How many times machine code has been built."""
        return self.compiler.compilations if self.compiler else 0

    @property
    def statistics(self) -> dict[str, int]:
        """Counts of runs, compilations and cache hits, and the bytes held as weights and as working memory."""
        functions = [route.function for route in list(self._routes_by_set.values()) if route.function]
        executables = [executable for function in functions for executable in function.all_executables()]
        weights = {key: size for executable in executables for key, size in executable.weight_sizes.items()}
        return {
            "runs": self._runs,
            "compilations": self.compilations,
            "cache_hits": self.compiler.cache_hits if self.compiler else 0,
            "weight_bytes": sum(weights.values()),
            "working_bytes": sum(executable.working_bytes for executable in executables),
        }

    @property
    def state(self) -> dict[str, Any]:
        """A copy of what `state=` keeps, by input name. Feeding it to a run takes the program back to this point."""
        return {}

    def reset(self) -> None:
        """Start the state afresh, as zeros. An open axis has size 0 if it grows, and else size 1."""

    def run(self, feeds: Mapping[str, Any], should_stop: StopTest = None) -> dict[str, Any]:
        """New arrays by output name. `should_stop` is polled between steps, every few milliseconds."""
        results = self.launch(feeds, should_stop)
        return results if self.accelerator is None else {name: on_host(value) for name, value in results.items()}

    def start(self, feeds: Mapping[str, Any]) -> PendingRun:
        """Enqueue a run on a GPU and return without waiting for it. Any other device has finished by then."""
        return PendingRun(self.launch(feeds), self.accelerator)

    def launch(
        self, feeds: Mapping[str, Any], should_stop: StopTest = None, trace: Trace | None = None
    ) -> dict[str, Any]:
        """Like `run`, but results stay where they were computed, and each step is added to `trace`."""
        route = (feeds.__class__ is dict and self._routes.get(tuple(feeds))) or self._route(feeds)
        arguments = []
        for name, type, dtype in route.inputs:
            value = feeds[name]
            arguments.append(value if is_ready(value, dtype) else self._argument(name, type, value))
        self._runs += 1
        try:
            return dict(zip(self._output_names, route.run(arguments, should_stop, trace)))  # noqa: B905
        except LimitError:
            raise
        except MemoryError as error:
            raise LimitError(f"the run needs more memory than there is; check the inputs' sizes. {error}") from None

    def prepare(self, shapes: Shapes | None = None) -> Program:
        """Compile for the usual run, which feeds the inputs that it must and those that `shapes` names."""
        inputs, self._shapes = self.source.interface.inputs, shapes
        for name in shapes or ():
            if name not in inputs:
                raise unknown_name("input", name, inputs)
        check_shapes(inputs, shapes or {})
        fed = [name for name, type in inputs.items() if name in (shapes or ()) or not _may_be_absent(type)]
        if (function := self._route(dict.fromkeys(fed)).function) is not None:
            if shapes is not None:
                shapes = {name: [n if isinstance(n, str) else int(n) for n in shape] for name, shape in shapes.items()}
                function.name += ascii(sorted(shapes.items()))
            function.prepare(shapes)
        return self

    def _argument(self, name: str, type: InputType, value: Any) -> Any:
        return as_argument(name, type, (self.accelerator and self.accelerator.adopt(name, value)) or value)

    def _route(self, feeds: Mapping[str, Any]) -> _Route:
        if feeds.__class__ is not dict and not isinstance(feeds, Mapping):
            raise FeedError(f"feeds must be a dict of arrays by input name, not {type(feeds).__name__}")
        route = self._routes.get(names := tuple(feeds))
        if route is None:
            with no_fork():
                route = self._routes_by_set.get(frozenset(names)) or self._new_route(set(names))
            self._routes[names] = route = self._routes_by_set.setdefault(frozenset(names), route)
        return route

    def _new_route(self, names: set[str]) -> _Route:
        source, inputs = self.source, self.source.interface.inputs
        for name in names:
            if name not in inputs:
                raise unknown_name("input", name, inputs)
        absent = {name: type for name, type in inputs.items() if name not in names}
        if missing := [name for name, type in absent.items() if not _may_be_absent(type)]:
            raise missing_inputs(missing)
        if stored := [name for name, type in absent.items() if type.is_stored]:
            source = source.derived("with_constants", stored)
        inputs, function = source.interface.inputs, None
        run: Runner
        if self.compiler is None:
            run = partial(_interpret, source.open(), inputs)
        else:
            function = Function(self.compiler, source, ascii(sorted(absent)), partial(check_arguments, inputs))
            if names.intersection(name for name, type in self.source.interface.inputs.items() if type.is_stored):
                function.reason = "an input with a stored value is fed for the first time"
            run = function.run
        if not names.issuperset(inputs):
            run = partial(_with_empty_optionals, run, [name not in names for name in inputs])
        return _Route(_fed(inputs, names), run, function)


def _fed(inputs: Mapping[str, InputType], names: set[str]) -> list[tuple[str, InputType, Any]]:
    """Each with the element type of arrays that need no further look."""
    return [
        (name, type, type.dtype if type.kind == "tensor" else None) for name, type in inputs.items() if name in names
    ]


def _may_be_absent(type: InputType) -> bool:
    return type.is_stored or type.kind == "optional"


def _unpickled(kind: type[Program], source: Source, options: Options, shapes: Shapes | None, code: Any) -> Program:
    """Code from another processor or another version of ferrule is compiled again."""
    program = kind(source, options)
    if program.compiler is not None:
        program.compiler.artifacts = code.get(program._identity(), {})
    return program.prepare(shapes)


def _interpret(
    graph: Any, inputs: Mapping[str, InputType], arguments: Sequence[Any], should_stop: StopTest, trace: Trace | None
) -> list[Any]:
    with no_fork():
        from ferrule.backends.reference import interpret

    if trace is not None:
        raise UnsupportedError("only generated code can be profiled; use the cpu device")
    check_arguments(inputs, arguments)
    return [copied(value) for value in interpret(graph, arguments)]


def _with_empty_optionals(run: Runner, empty: list[bool], arguments: Sequence[Any], *rest: Any) -> list[Any]:
    given = iter(arguments)
    return run([None if is_empty else next(given) for is_empty in empty], *rest)
