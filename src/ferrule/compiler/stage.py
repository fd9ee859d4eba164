"""The pipeline. A stage takes some nodes and, for the inputs that it meets, compiles as far as it can see.

    observe the inputs -> specialise -> partition -> have the device build its part

Each result is a variant. A variant runs its native code, then its host ops, and hands what is left to a new stage.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ferrule.backends.device import Call, Device, DeviceArray, Executable, StepInfo, Trace, compiling, on_host
from ferrule.backends.reference.interpreter import evaluate_node
from ferrule.compiler.partition import partition
from ferrule.compiler.signature import Observation, Signature, generalize
from ferrule.compiler.specialize import NeedsInputValues, Specializer
from ferrule.errors import RunError, ShapeError
from ferrule.ir import Graph, Node, OpaqueType, Output, Parameter, TensorType, Type
from ferrule.ir.node import ancestors
from ferrule.ir.sizes import Expression, Size, Symbol, as_symbol, assuming, substitute
from ferrule.ir.types import INT32, INT64, STRING, type_of
from ferrule.ops.elementwise import cast
from ferrule.ops.known import SMALL, known
from ferrule.ops.opaque import Control
from ferrule.ops.sources import Constant, size_tensor

MAX_VARIANTS = 32
MAX_BINDINGS = 64

StopTest = Callable[[], bool] | None


@dataclass
class Workshop:
    """What all stages of one program share."""

    device: Device
    compilations: int = 0
    host_ops: dict[str, None] = field(default_factory=dict)


@dataclass
class Variant:
    """Values are numbered: the stage's inputs, `constants`, the device's results, then the host's."""

    signature: Signature
    constants: list[Any]
    executable: Executable | None
    device_inputs: list[int]
    host_steps: list[tuple[Node, list[int], list[Stage]]]
    handed_on: list[int]
    # Those of `handed_on` that somebody else also holds, so that a caller must get a copy.
    shared: list[int]
    following: Stage | None


Binding = tuple[Variant, dict[Symbol, int], Call | None]


class Stage:
    def __init__(
        self,
        workshop: Workshop,
        nodes: list[Node],
        inputs: Sequence[Output],
        results: Sequence[Output],
        inherited: Sequence[Symbol] = (),
        varying: Collection[Symbol] = (),
    ) -> None:
        """`inherited` symbols get their values from the stage before. Those in `varying` are never specialised."""
        self.workshop, self.nodes, self.inputs, self.results = workshop, nodes, list(inputs), list(results)
        self.inherited, self.varying = list(inherited), set(varying)
        self.declared = [
            (index, value.dtype, [as_symbol(size) or size for size in value.shape])
            for index, value in enumerate(self.inputs)
            if isinstance(value.type, TensorType)
        ]
        # The inputs whose elements, and not only shapes, a variant is compiled for.
        self.pinned: tuple[int, ...] = ()
        self.variants: list[Variant] = []
        self.history: list[Observation] = []
        self.bindings: dict[Hashable, Binding] = {}
        # Explains, in the terms of whoever feeds this stage, why some arguments do not fit.
        self.check: Callable[[Sequence[Any]], None] | None = None

    @staticmethod
    def of(workshop: Workshop, graph: Graph) -> Stage:
        return Stage(workshop, graph.nodes(), list(graph.inputs.values()), graph.output_values)

    def run(self, arguments: Sequence[Any], should_stop: StopTest = None, trace: Trace | None = None) -> list[Any]:
        """Arrays among `arguments` must be row-major and aligned. Each step is added to `trace`, if there is one."""
        stage, inherited = self, ()
        while True:
            if should_stop is not None and should_stop():
                raise RunError("the run was asked to stop")
            variant, sizes, call = stage.binding(arguments, inherited)
            values = [*arguments, *variant.constants]
            if call is not None:
                given = [values[index] for index in variant.device_inputs]
                values += call(given) if trace is None else call.timed(given, trace)
            if variant.host_steps:
                sizes = dict(sizes)
                for node, sources, regions in variant.host_steps:
                    run_region, start = partial(_run_region, regions, should_stop, trace), time.perf_counter()
                    results = evaluate_node(
                        node, [on_host(values[index]) for index in sources], sizes, None, run_region
                    )
                    values += map(row_major, results)
                    if trace is not None and not regions:
                        trace.append(
                            (StepInfo(f"Host {node.op.name}", (), node.origins, 0, 0), start, time.perf_counter())
                        )
            handed_on = [values[index] for index in variant.handed_on]
            if variant.following is None:
                for position in variant.shared:
                    handed_on[position] = copied(handed_on[position])
                return handed_on
            stage, arguments = variant.following, handed_on
            inherited = tuple([sizes[symbol] for symbol in stage.inherited])  # type: ignore[assignment]

    def binding(self, arguments: Sequence[Any], inherited: tuple[int, ...] = ()) -> Binding:
        """The variant for these inputs, made ready for their sizes."""
        binding = self.bindings.get(self._key(arguments, inherited))
        if binding is None:
            with compiling():
                binding = self._bind(arguments, inherited)
                if len(self.bindings) >= MAX_BINDINGS:
                    del self.bindings[next(iter(self.bindings))]
                self.bindings[self._key(arguments, inherited)] = binding
        return binding

    def _key(self, arguments: Sequence[Any], inherited: tuple[int, ...]) -> Hashable:
        forms: list[Any] = [(a.shape, a.dtype) if type(a) is np.ndarray else _form(a) for a in arguments]
        pinned = self.pinned
        return (*forms, inherited, pinned, *[_content(arguments[index]) for index in pinned])

    def _bind(self, given: Sequence[Any], inherited: tuple[int, ...]) -> Binding:
        arguments = [value if type(value) is np.ndarray else stand_in(value) for value in given]
        symbols = self._learn_symbols(arguments, inherited)
        while True:
            for index in self.pinned:
                arguments[index] = on_host(given[index])
            observation, expected_to_vary = self._observe(arguments, symbols)
            for variant in self.variants:
                if (sizes := variant.signature.match(observation)) is not None:
                    return variant, sizes, variant.executable.bind(sizes) if variant.executable else None
            signature = generalize(observation, self.history, expected_to_vary)
            with assuming(signature.assumptions):
                inputs, sizes_now = self._typed_inputs(arguments, symbols, iter(signature.sizes))
                try:
                    variant = self._compile(signature, inputs, sizes_now)
                except NeedsInputValues as need:
                    self.pinned += tuple(index for index, value in enumerate(inputs) if value in need.inputs)
                    continue
            self.history = [*self.history, observation][-MAX_VARIANTS:]
            self.variants = [*self.variants, variant][-MAX_VARIANTS:]

    def _learn_symbols(self, arguments: Sequence[Any], inherited: tuple[int, ...]) -> dict[Symbol, int]:
        """Also checks the shapes. A cache that grows passes here for every token, so it builds no types."""
        symbols: dict[Symbol, int] = dict(zip(self.inherited, inherited, strict=True))
        computed: list[tuple[int, Size, int]] = []
        for index, dtype, sizes in self.declared:
            argument = arguments[index]
            if not isinstance(argument, np.ndarray) or argument.dtype != dtype or argument.ndim != len(sizes):
                self._refuse(arguments, index)
            for size, number in zip(sizes, argument.shape, strict=True):
                if isinstance(size, Expression):
                    computed.append((index, size, number))
                elif (symbols.setdefault(size, number) if isinstance(size, Symbol) else size) != number:
                    self._refuse(arguments, index)
        for index, size, number in computed:
            if substitute(size, symbols) != number:
                self._refuse(arguments, index)
        return symbols

    def _refuse(self, arguments: Sequence[Any], index: int) -> NoReturn:
        if self.check is not None:
            self.check(arguments)
        value = self.inputs[index]
        raise ShapeError(f"{value.node} is {type_of(arguments[index])} where {value.type} is expected")

    def _observe(self, arguments: Sequence[Any], symbols: dict[Symbol, int]) -> tuple[Observation, set[int]]:
        """`_typed_inputs` reads the numbers back in the order in which they are listed here."""
        numbers = list(symbols.values())
        expected_to_vary = {
            position for position, symbol in enumerate(symbols) if self.varying and symbol in self.varying
        }
        form: list[Any] = [self.pinned]
        for index, (value, argument) in enumerate(zip(self.inputs, arguments, strict=True)):
            if not isinstance(argument, np.ndarray):
                form.append(type(argument))
                continue
            form.append((argument.dtype, argument.ndim))
            if isinstance(value.type, OpaqueType):
                numbers += argument.shape
            if index in self.pinned:
                form.append(argument.shape if _holds_sizes(argument) else (argument.shape, _content(argument)))
                if _holds_sizes(argument):
                    # Where sizes already vary, a count computed from the data surely will.
                    if self.inherited and self.varying and argument.size == 1:
                        expected_to_vary.add(len(numbers))
                    numbers += argument.ravel().tolist()
        return Observation(tuple(form), tuple(numbers)), expected_to_vary

    def _typed_inputs(
        self, arguments: Sequence[Any], symbols: dict[Symbol, int], numbers: Iterator[Size]
    ) -> tuple[list[Output], dict[Symbol, Size]]:
        sizes = {symbol: next(numbers) for symbol in symbols}
        inputs = []
        for index, (value, argument) in enumerate(zip(self.inputs, arguments, strict=True)):
            type = value.type
            if isinstance(type, TensorType):
                type = substituted(type, sizes)
            elif isinstance(argument, np.ndarray):
                type = TensorType(argument.dtype, tuple(next(numbers) for _ in argument.shape))
            if index not in self.pinned or not isinstance(argument, np.ndarray):
                inputs.append(Parameter(str(index), type)())
            elif _holds_sizes(argument):
                elements = np.array([next(numbers) for _ in range(argument.size)], object).reshape(argument.shape)
                inputs.append(cast(size_tensor(elements), argument.dtype))
            else:
                inputs.append(Constant(argument.copy())())
        return inputs, sizes

    def _compile(self, signature: Signature, inputs: list[Output], sizes: dict[Symbol, Size]) -> Variant:
        workshop = self.workshop
        specializer = Specializer(workshop.device, dict(zip(self.inputs, inputs, strict=True)), sizes)
        specializer.rebuild(self.nodes)
        results = [specializer.values[value] for value in self.results]
        parts = partition(workshop.device, results)

        numbers = {value: index for index, value in enumerate(inputs) if isinstance(value.op, Parameter)}
        made = [*parts.constant, *parts.from_device, *(output for node in parts.on_host for output in node.outputs)]
        numbers.update({value: index for index, value in enumerate(made, len(inputs))})

        executable, read = None, []
        if parts.from_device:
            nodes = ancestors(value.node for value in parts.from_device)
            read = [node.output() for node in nodes if isinstance(node.op, Parameter)]
            graph = Graph(read, {str(index): value for index, value in enumerate(parts.from_device)})
            if parts.waiting or parts.on_host:
                graph = graph.copy()  # Passes edit in place, and the other parts still read these nodes.
            del nodes
            executable = workshop.device.build(graph)
            workshop.compilations += 1

        host_steps = []
        for node in parts.on_host:
            regions = node.op.regions if isinstance(node.op, Control) else ()
            host_steps.append((node, [numbers[s] for s in node.sources], [Stage.of(workshop, r) for r in regions]))
            if not regions and node.sources:
                workshop.host_ops[str(node)] = None

        following = None
        if parts.waiting:
            known_now = {*signature.assumptions.examples, *(s for n in parts.on_host for s in n.defined_symbols())}
            mentioned = [node.op.symbols for node in parts.waiting] + [
                v.node.defined_symbols() for v in parts.handed_on
            ]
            inherited = sorted(known_now & frozenset().union(*mentioned), key=lambda symbol: symbol.name)
            varying = signature.assumptions.examples.keys()
            following = Stage(workshop, parts.waiting, parts.handed_on, results, inherited, varying)
        return Variant(
            signature,
            [row_major(known(value)) for value in parts.constant],
            executable,
            [numbers[value] for value in read],
            host_steps,
            [numbers[value] for value in parts.handed_on],
            [
                position
                for position, value in enumerate(parts.handed_on)
                if value not in parts.from_device or parts.on_host or parts.handed_on.index(value) != position
            ],
            following,
        )


def _run_region(
    regions: list[Stage], should_stop: StopTest, trace: Trace | None, index: int, arguments: Sequence[Any]
) -> list[Any]:
    return list(map(on_host, regions[index].run(arguments, should_stop, trace)))


def substituted(type: TensorType, sizes: dict[Symbol, Any]) -> Type:
    return TensorType(type.dtype, tuple(substitute(size, sizes) for size in type.shape))


def _holds_sizes(array: Any) -> bool:
    return array.dtype in (INT32, INT64) and array.size <= SMALL


def _form(value: Any) -> Any:
    return (value.shape, value.dtype) if isinstance(value, DeviceArray) else type(value)


def stand_in(value: Any) -> Any:
    """For an array on a device, one of its type in main memory that costs nothing."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if isinstance(value, DeviceArray) else value


def _content(value: Any) -> Hashable:
    if not isinstance(value, np.ndarray):
        return value.numpy().tobytes() if isinstance(value, DeviceArray) else None
    return tuple(value.flat) if value.dtype == STRING else value.tobytes()


def row_major(value: Any) -> Any:
    """An array as native code needs it. Anything else stays as it is."""
    if isinstance(value, np.ndarray) and not (value.flags.c_contiguous and value.flags.aligned):
        return np.array(value, order="C")
    return value


def copied(value: Any) -> Any:
    if isinstance(value, list):
        return [copied(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) else copy.copy(value)
