"""A loaded model as a layer, whose stored weights can train."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.autodiff.regions import inner_constants, stored_in_regions, with_stored_as_inputs
from ferrule.errors import FeedError, GraphError
from ferrule.formats.variables import TRAINABLE, stored_array
from ferrule.ir import Array, Graph, Node, Op, Output, Parameter, Result, Size, TensorType, Undecided
from ferrule.ir.graph import bind_symbols
from ferrule.ir.node import originating
from ferrule.ir.sizes import Call, Expression, Symbol, from_atom, substitute
from ferrule.nn.activations import plain
from ferrule.nn.lora import Adapter, LoRA
from ferrule.nn.module import Module, matching
from ferrule.nn.narrowing import take_narrowed
from ferrule.nn.ports import BATCH
from ferrule.nn.variables import Variable, current_trace
from ferrule.ops.checks import require
from ferrule.ops.known import known
from ferrule.ops.opaque import Deferred
from ferrule.ops.sources import Sizes

# A tensor with entries this large is an attention mask.
MASK_SIZE = 1e4
# What ferrule's writers call a constant of a formula, and integers or booleans that they turn into floats.
MADE_UP = re.compile(r"(constant|Cast)_\d+")
# What PyTorch's exporters call a weight that they have transposed or folded, and whose own name is thereby lost.
NUMBERED = re.compile(r"(onnx::\w+_|val_)?\d+")


def _readers(value: Output) -> Iterator[tuple[Node, int]]:
    """Those that compute with a value, past changes of shape and type."""
    for handle in value.consumers:
        if isinstance(handle.node.op, ops.Reshape | ops.Cast):
            yield from _readers(handle.node.output())
        else:
            yield handle.node, handle.index


def _is_setting(reader: Node, index: int) -> bool:
    """Whether this input is stored but not learnt: a mean, a variance, a divisor, a quantization scale or a size."""
    function = getattr(reader.op, "function", "")
    if function in ("subtract", "divide") and index == 1:
        return True
    if function == "add" and any(getattr(node.op, "function", "") == "sqrt" for node, _ in _readers(reader.output())):
        return True
    return isinstance(reader.op, ops.Quantize | ops.Dequantize) or reader.op.is_relevant_to_shapes(index)


def _is_listed(value: Output) -> bool:
    return isinstance(value.op, Parameter) or any(origin.startswith("initializer") for origin in value.node.origins)


def _is_learnt(value: Output) -> bool:
    readers, array = list(_readers(value)), stored_array(value)
    assert array is not None
    # A lone number is most often a constant of a formula, unless the file lists it as a vector among its weights.
    is_weight = array.size > 1 or (array.ndim > 0 and _is_listed(value))
    if not is_weight or not readers or any(_is_setting(*pair) for pair in readers):
        return False
    return bool(abs(array).max(initial=0) < MASK_SIZE)


def _is_filled(value: Output) -> bool:
    """Whether the file's nodes fill it with one number, as they do a recurrence's first state."""
    array = stored_array(value)
    return bool(value.node.origins and not _is_listed(value) and array is not None and (array == array.flat[:1]).all())


def _learnt(graph: Graph, stored: Mapping[str, Output]) -> set[str]:
    """The weights that the file marks as trainable, or if it marks none, those that look so."""
    if any(TRAINABLE in value.rt_info for value in stored.values()):
        return {name for name, value in stored.items() if value.rt_info.get(TRAINABLE)}
    is_ours = "samediff" in graph.metadata or (graph.metadata.get("onnx") or {}).get("producer_name") == "ferrule"
    fixed = {name for name in stored if is_ours and MADE_UP.fullmatch(name)}
    if "onnx" in graph.metadata:
        fixed |= {name for name, value in graph.values().items() if name in stored and _is_filled(value)}
    return {name for name, value in stored.items() if name not in fixed and _is_learnt(value)}


def _lost_names(weight: Output) -> set[str]:
    """What a numbered weight was called, by the paths in its readers' names and by the bias added to their results."""
    names = set()
    for reader, _ in _readers(weight):
        for path in re.findall(r'"/([^"]+)/[^"/]+"', " ".join(reader.origins)):
            # A member of a Sequential repeats its parent's name, as in /layer1/layer1.0/conv1/Conv.
            layer = re.sub(r"(?<![^/])([^/]+)/(?=\1\.)", "", path).replace("/", ".")
            names.add(f"{layer}.{'weight' if _array(weight).ndim > 1 else 'bias'}")
        for node, _ in _readers(reader.output()) if _array(weight).ndim > 1 else ():
            if getattr(node.op, "function", "") == "add":
                terms = [name for source in node.sources for name in source.tensor.names]
                names |= {name.removesuffix("bias") + "weight" for name in terms if name.endswith(".bias")}
    return names


def _chosen(patterns: list[str], stored: Mapping[str, Output], learnt: set[str]) -> list[str]:
    lost = {name: _lost_names(stored[name]) for name in stored if name in learnt and NUMBERED.fullmatch(name)}
    found = set(matching(patterns, dict.fromkeys([*(name for names in lost.values() for name in names), *stored])))
    chosen = [name for name in stored if name in patterns or (name in learnt and found & {name, *lost.get(name, ())})]
    missed = [
        name for name, names in lost.items() if not names and name not in chosen and _array(stored[name]).ndim > 1
    ]
    if missed and not stored.keys() >= set(patterns):
        warnings.warn(
            f"the file does not say which layers {len(missed)} of its matrices belong to, such as {missed[:3]}, so "
            "no layer's pattern takes them; list those that are to train by name",
            stacklevel=3,
        )
    return chosen


def _array(weight: Output) -> Array:
    return np.asarray(stored_array(weight))


def _adapted(lora: LoRA, stored: Mapping[str, Output], learnt: set[str], trained: list[str]) -> list[str]:
    if not isinstance(lora, LoRA):
        raise GraphError(f"lora must be such as nn.LoRA('*.query.*', rank=8), not {lora!r}")
    patterns = [lora.targets] if isinstance(lora.targets, str) else list(lora.targets)
    names = [name for name in _chosen(patterns, stored, learnt) if _array(stored[name]).ndim > 1]
    if not names:
        raise GraphError(f"{patterns} names no matrix or filter for LoRA to adapt; `ferrule inspect` lists the weights")
    if both := [name for name in names if name in trained]:
        raise GraphError(f"{both[0]!r} is both trainable and a target of LoRA; choose one")
    return names


def _has_outputs_first(weight: Output) -> bool:
    return any(isinstance(node.op, ops.Transpose | ops.Conv) for node, _ in _readers(weight))


def _lift(graph: Graph, weights: Mapping[str, Output]) -> None:
    """Make the branches and loops that hold any of these weights read them from outside."""
    outside = set(graph.nodes())
    lifted: dict[Op, Output] = {
        value.op: value if value.node in outside else value.op().named(name)
        for name, value in sorted(weights.items(), key=lambda pair: pair[1].node in outside)
        if isinstance(value.op, ops.Constant)
    }
    for node in graph.nodes():
        if stored_in_regions(node.op, lifted):
            with originating(node.origins):
                copy = with_stored_as_inputs(node, lifted)
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                old.replace(new)


class Imported(Module):
    """A graph from `ferrule.load`, called with its inputs in order or by name.

    `trainable` lists names or shell patterns of the weights to train. By default all train but running statistics
    and settings, or with `lora` only its adapters. `outputs` names the values to return, intermediate ones too: one as
    it is, several in a dict.
    """

    _makes_variables = False

    def __init__(
        self,
        graph: Graph,
        trainable: str | Iterable[str] | None = None,
        *,
        lora: LoRA | None = None,
        outputs: str | Iterable[str] | None = None,
    ) -> None:
        if not isinstance(graph, Graph):
            raise GraphError(f"Imported takes a Graph, not {type(graph).__name__}; read a file with ferrule.load first")
        self._graph = graph = graph.copy()
        if "onnx" in graph.metadata:
            from ferrule.formats.onnx.hoisting import expose_weights

            expose_weights(graph)
        values = graph.values()
        self._outputs = graph.output_names if outputs is None else [outputs] if isinstance(outputs, str) else [*outputs]
        for name in self._outputs:
            if name not in values:
                raise GraphError(f"the model has no value named {name!r}; `ferrule inspect` lists what it has")
        inner = {name: value for value in inner_constants(graph.nodes()) for name in value.tensor.names}
        stored = {
            name: value
            for name, value in (inner | values).items()
            if (array := stored_array(value)) is not None and array.dtype.kind == "f"
        }
        learnt = _learnt(graph, stored)
        if trainable is None:
            names = [name for name in stored if name in learnt and lora is None]
        else:
            names = _chosen([trainable] if isinstance(trainable, str) else list(trainable), stored, learnt)
        adapted = [] if lora is None else _adapted(lora, stored, learnt, names)
        names += adapted
        for name in names:
            if not stored[name].consumers:
                raise GraphError(f"no node reads {name!r}, so it cannot train; leave it out")
        first_names = {stored[name]: name for name in reversed(names)}
        weights = {name: value for value, name in reversed(first_names.items())}
        _lift(graph, weights)
        by_name = graph.values()
        self._narrowed = take_narrowed(graph, names)
        self._weights = {
            name: Variable(_array(by_name[name]), name=name, copy=False)
            for name in weights
            # A weight that has one name outside a loop and another inside trains under the outer.
            if name in by_name and name not in adapted
        }
        self._adapters = {
            name: Adapter(name, _array(value).shape, _has_outputs_first(value), lora)
            for name, value in weights.items()
            if lora is not None and name in by_name and name in adapted
        }

    def _children(self) -> Iterable[tuple[Any, Any]]:
        return [*self._weights.items(), *self._adapters.items()]

    def _data_inputs(self) -> tuple[list[str], list[str]]:
        """Those that must be given, and those that may be given in order. Old SameDiff files store a value for all."""
        inputs = self._graph.inputs
        needed = [name for name, value in inputs.items() if stored_array(value) is None]
        return needed, needed or [name for name in inputs if name not in self._weights and name not in self._adapters]

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        graph = self._graph
        needed, ordered = self._data_inputs()
        given = dict(zip(ordered, inputs, strict=False)) | named
        if len(given) != len(inputs) + len(named) or not set(needed) <= given.keys() <= graph.inputs.keys():
            raise FeedError(f"the model takes the inputs {needed}, but got {len(inputs)} in order and {list(named)}")
        sizes: dict[Symbol, Size] = {}
        values = {graph.inputs[name]: _fitted(name, graph.inputs[name], x, sizes) for name, x in given.items()}
        by_name = graph.values()
        for name, variable in self._weights.items():
            if by_name[name] not in values:
                values[by_name[name]] = ops.cast(variable(), by_name[name].dtype)
        values |= {by_name[name]: ops.cast(ops.Constant(x)(), np.float32) for name, x in self._narrowed.items()}
        adapters = {by_name[name]: adapter for name, adapter in self._adapters.items()}
        for weight, adapter in adapters.items():
            values[weight] = ops.Constant(_array(weight))() + ops.cast(adapter.change(), weight.dtype)
        _rebuild(graph, values, sizes, adapters)
        results = {name: values[by_name[name]] for name in self._outputs}
        return results if len(results) > 1 else next(iter(results.values()))

    def graph(self, example: Any = None, *, dynamic: bool | None = None) -> Graph:
        """The loaded graph with the present weights, adapters merged. Its inputs, outputs and names are as before."""
        graph = self._graph.copy()
        by_name = graph.values()
        arrays = self._narrowed | {name: variable.value for name, variable in self._weights.items()}
        arrays |= {name: adapter.merged(_array(by_name[name])) for name, adapter in self._adapters.items()}
        trained = {by_name[name] for name in arrays}
        for value in by_name.values() if "onnx" in graph.metadata else ():
            if value not in trained and _is_filled(value) and value.dtype.kind == "f" and _is_learnt(value):
                value.tensor.names = []  # Exported under a name, it would pass for a weight the next time.
        for name, array in arrays.items():
            node, array = by_name[name].node, array.astype(by_name[name].dtype, copy=False)
            old = node.op
            node.op = Parameter(old.label, old.type, array) if isinstance(old, Parameter) else ops.Constant(array)
        return graph

    def feeds(self, batch: Any) -> dict[str, Array]:
        parts = batch if isinstance(batch, tuple) else (batch,)
        given = batch if isinstance(batch, Mapping) else dict(zip(self._data_inputs()[1], parts, strict=False))
        return {name: np.asarray(part, self._graph.inputs[name].type.dtype) for name, part in given.items()}


def _fitted(name: str, declared: Output, x: Any, sizes: dict[Symbol, Size]) -> Output:
    x = plain(x, "Imported")
    if isinstance(declared.type, TensorType):
        fits = declared.partial_shape.compatible(x.partial_shape)
        require(fits, f"the model's input {name!r} is {declared.type}, but the data is {x.type}")
        if declared.rank and isinstance(declared.shape[0], int) and not isinstance(x.shape[0], int):
            current_trace().fixed_batch = declared.shape[0]
        pairs = list(zip(declared.shape, x.shape, strict=True))
        for wanted, size in pairs[1:]:
            if isinstance(wanted, int):
                current_trace().settle(size)
        x = ops.reshape(x, [wanted if isinstance(wanted, int) else size for wanted, size in pairs])
        bind_symbols(declared.type, x.type, sizes)
    dtype = declared.type.dtype or x.dtype
    require(dtype.kind not in "iub" or x.dtype.kind != "f", f"the model's input {name!r} takes {dtype}, not floats")
    return ops.cast(x, dtype)


def _aligned(operands: list[Output]) -> list[Output]:
    """Open sizes that are broadcast together, and were equal in the first batch, are written alike and must stay equal.

    Exported position tables and masks would otherwise hide that attention's scores are square.
    """
    if not (examples := current_trace().examples) or not all(isinstance(x.type, TensorType) for x in operands):
        return operands
    places: dict[Size, int] = {from_atom(symbol): place for place, symbol in enumerate(examples)}

    def simplest(size: Size, axis: int) -> Size:
        others = [x.shape[axis] for x in operands if x.rank >= -axis and isinstance(x.shape[axis], Expression)]
        equal = [other for other in others if substitute(other, examples) == substitute(size, examples) != 1]
        return min(equal, key=lambda other: places.get(other, len(places))) if size in equal else size

    return [ops.reshape(x, [simplest(size, axis) for axis, size in enumerate(x.shape, -x.rank)]) for x in operands]


def _if_not_empty(size: Size) -> Size:
    """`size`, given that the data's open sizes are not 0. ONNX's Reshape gives 0 a meaning that hides equal sizes."""
    if not isinstance(size, Expression) or not (examples := current_trace().examples):
        return size
    own = [symbol for symbol in size.symbols if symbol in examples or symbol == Symbol(BATCH)]
    raised = substitute(size, {symbol: from_atom(symbol) + 1 for symbol in own})
    simpler = substitute(raised, {symbol: from_atom(symbol) - 1 for symbol in own})
    return simpler if len(str(simpler)) < len(str(size)) else size


def _low_rank_product(node: Node, sources: list[Output], adapters: Mapping[Output, Adapter]) -> Output | None:
    """A product with an adapted matrix, as one with the stored matrix and two thin ones."""
    if not isinstance(node.op, ops.MatMul):
        return None
    is_turned = node.sources[1].op == ops.Transpose((1, 0))
    weight = node.sources[1].node.sources[0] if is_turned else node.sources[1]
    if weight not in adapters or weight.rank != 2:
        return None
    matrix = ops.Constant(_array(weight))()
    return sources[0] @ (ops.transpose(matrix) if is_turned else matrix) + adapters[weight].product(
        sources[0], is_turned
    )


def _cast_last(value: Output) -> Output:
    """Old SameDiff files hold shapes as floats. Entries that are picked before that cast are known as sizes."""
    if not isinstance(value.op, ops.Slice | ops.Gather | ops.Reshape):
        return value
    source = _cast_last(value.node.sources[0])
    if not isinstance(source.op, ops.Cast) or not isinstance(source.node.sources[0].op, Sizes):
        return value
    picked = value.op(source.node.sources[0], *value.node.sources[1:])
    if (sizes := known(picked)) is None or any(isinstance(size, Expression) for size in sizes.flat):
        return value
    return ops.constant(sizes.astype(source.dtype))


def _applied(op: Op, sources: list[Output]) -> Sequence[Output]:
    """What waited for a rank or a size may have it now."""
    if isinstance(op, Deferred):
        with suppress(Undecided):
            return [_cast_last(value) for value in op.expand(*sources)]
    if isinstance(op, ops.Reshape):
        op = op.map_sizes(_if_not_empty)
    if isinstance(op, ops.Gather | ops.Transpose) and type(cast := sources[0].op) is ops.Cast:
        stored = sources[0].node.sources[0]
        if isinstance(stored.op, ops.Constant):  # Or all of it would be widened.
            return [cast(op(stored, *sources[1:]))]
    return Node(op, _aligned(sources) if isinstance(op, ops.Elementwise) else sources).outputs


def _rebuild(
    graph: Graph, values: dict[Output, Output], sizes: dict[Symbol, Size], adapters: Mapping[Output, Adapter]
) -> None:
    """Add to `values` a copy of each node that has none, built on the copies of its sources."""
    # What the sizes that the file's broadcasts give have turned out to be.
    broadcasts: dict[Call, Size] = {}
    for node in graph.nodes():
        if isinstance(node.op, Result) or all(output in values for output in node.outputs):
            continue
        op, sources = node.op.with_sizes(sizes, broadcasts), [values[source] for source in node.sources]
        if isinstance(op, Parameter) and op.default is not None:
            op = ops.Constant(op.default)
        with originating(node.origins):
            product = _low_rank_product(node, sources, adapters)
            copies = _applied(op, sources) if product is None else [product]
        for old, new in zip(node.outputs, copies, strict=True):
            values[old] = new
            if op.opaque:
                bind_symbols(old.type, new.type, sizes)
            elif isinstance(op, ops.Elementwise):
                for before, after in zip(old.shape, new.shape, strict=True):
                    if isinstance(before, Expression) and isinstance(before.atom, Call):
                        broadcasts[before.atom] = after
