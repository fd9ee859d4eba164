"""Making sizes follow a graph's edits.

An op's attributes mention the sizes of inputs, with no edge to show it. When an input is replaced, its sizes become
those of the replacement at once. Which sizes any other edit takes away shows only when a graph lists its inputs, so
the edit leaves equations on the nodes, and the graph solves them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from ferrule.errors import GraphError, ShapeError
from ferrule.ir.equations import Elimination, Equation, Nominal, equations_by_name
from ferrule.ir.graph import Graph, Parameter, bind_symbols, graphs_with_input
from ferrule.ir.node import Input, Node, Op, Output, Tensor, ancestors, descendants, infer_again, originating, rewire
from ferrule.ir.sizes import (
    Call,
    Shape,
    Size,
    Symbol,
    Undecided,
    as_symbol,
    fresh_symbol,
    from_atom,
    substitute,
    symbols_in,
)
from ferrule.ir.types import TensorType, Type


@dataclass(eq=False)
class Edit:
    """What is left of a value whose readers were moved."""

    # Each of its sizes, with the size that took its place.
    equations: list[Equation]
    # Where each size around it came from, for messages.
    places: dict[Symbol, str]


def move_readers(old: Output, readers: Sequence[Input], new: Output, *, with_sizes: bool = False) -> None:
    """Connect `readers` of `old` to `new`, or none of them. `with_sizes` moves the uses of an input's sizes too."""
    if not isinstance(new, Output):
        raise GraphError(f"an input can only read an Output, not {type(new).__name__}")
    behind_new = set(ancestors([new.node]))
    around = _around(old, readers)
    users = [node for node in around if node not in behind_new]
    pairs = zip(_shape(old), _shape(new), strict=True) if len(_shape(old)) == len(_shape(new)) else ()
    equations: list[Equation] = [(a, b) for a, b in pairs if a != b and not isinstance(a, int)]

    moved: dict[Symbol, Size] = {}
    if with_sizes and isinstance(old.op, Parameter):
        shared = _axes(node for node in _parameters(around) if node is not old.node)
        for before, after in equations:
            if (symbol := as_symbol(before)) is not None and symbol not in shared:
                moved.setdefault(symbol, after)
        equations = [pair for pair in equations if as_symbol(pair[0]) not in moved]
    if behind_new.issuperset(_parameters(ancestors([old.node])) or [old.node]):
        equations = []  # The new value needs all that the old one did, so it is no other source of those sizes.
    _refuse_reused_names(equations, _axes(_parameters(behind_new.difference(around))), users)

    edit = Edit(equations, _places(around))
    memo: dict[Call, Size] = {}
    changed = [node for node in users if moved and not node.op.symbols.isdisjoint(moved)]
    with ExitStack() as undo:
        with _refusing(f"reading {new.type} there"):
            for node in changed:
                _set_op(node, node.op.with_sizes(moved, memo), undo)
        rewire(readers, new, changed)
        undo.pop_all()
    for earlier in _edits(users) if moved else ():
        earlier.equations = [(substitute(a, moved, memo), substitute(b, moved, memo)) for a, b in earlier.equations]
    # Nothing may read the new value but its sizes, and then its inputs carry the edit into the graph.
    for node in {*(reader.node for reader in readers), *_parameters(behind_new)}:
        node.edits += (edit,)


def follow_edits(graph: Graph) -> None:
    """Make the sizes in `graph` refer only to its inputs and nodes. If that is impossible, raise and change nothing."""
    inputs = [value.node for value in graph.inputs.values()]
    roots = [*inputs, *graph.results]
    order = ancestors(roots)
    cut_off = _with_readers(set(_parameters(order)).difference(inputs), order)
    if not cut_off.isdisjoint(graph.results):
        return  # An input's values are needed too, which the graph reports.
    # A value that stands in only for its sizes is not among those yet.
    edits = _edits(order)
    revealing = ancestors(_definers(symbols_in(after for edit in edits for _, after in edit.equations)))
    cut_off |= _with_readers(set(_parameters(revealing)).difference(inputs), revealing)
    order = ancestors(roots, cut_off)
    given = {symbol for symbol in _axes(inputs) if not symbol.definers}
    known = given | {
        symbol for node in {*order, *revealing} - cut_off if node.op.opaque for symbol in node.defined_symbols()
    }
    ops, equations = _opened_inputs(inputs, given)
    known |= symbols_in(size for _, size in equations)
    stale = [node for node in order if not node.op.symbols <= known]
    if not stale and not ops:
        return

    equations += [pair for edit in edits for pair in edit.equations]
    # A fixed size may be a 1 that is broadcast, so an open one is better evidence.
    equations.sort(key=lambda pair: isinstance(pair[1], int))
    # What is learnt by running a node cannot be used before that node.
    equations = [
        (before, after) for before, after in equations if not _is_learnt_from(after, symbols_in([before]) - known)
    ]
    elimination = Elimination(known, equations)
    elimination.add(
        equations_by_name(equations, given, {symbol for node in stale for symbol in node.op.symbols} - known)
    )
    with _refusing("this set of inputs"):
        ops |= {node: _eliminated(node, elimination, edits) for node in stale}
        _apply(ops, order)


def _around(old: Output, readers: Sequence[Input]) -> list[Node]:
    """The nodes that may mention the sizes of `old`. Some, such as an output that is its shape, no edge leads to."""
    roots = [old.node, *descendants([reader.node for reader in readers])]
    for graph in dict.fromkeys(
        graph for node in _parameters(ancestors([old.node])) for graph in graphs_with_input(node)
    ):
        roots += [*(value.node for value in graph.inputs.values()), *graph.results]
    return ancestors(roots)


def _refuse_reused_names(equations: Sequence[Equation], new_axes: Collection[Symbol], users: Sequence[Node]) -> None:
    nominal = Nominal()
    for before, after in equations:
        for symbol in symbols_in([before]).intersection(new_axes):
            if not symbol.serial and nominal(before) != nominal(after) and any(symbol in n.op.symbols for n in users):
                raise GraphError(
                    f"an axis of the size {before} would get the size {after}, but the graph and a new input both "
                    f"use the name {symbol.name!r}, and equal names are equal sizes; rename the new input's axis"
                )


def _opened_inputs(inputs: Sequence[Node], given: set[Symbol]) -> tuple[dict[Node, Op], list[Equation]]:
    """An input that copied an inner value's shape gets a symbol for each size that no other input determines."""
    ops: dict[Node, Op] = {}
    opened: dict[Size, Size] = {}
    nominal = Nominal()
    for node in inputs:
        shape = _shape(node.output())
        if node.edits and (loose := [size for size in shape if not symbols_in([size]) <= given]):
            opened |= {size: fresh_symbol(nominal.name(size) or "?") for size in loose if size not in opened}
            assert isinstance(node.op, Parameter)
            type = TensorType(node.output().dtype, tuple(opened.get(size, size) for size in shape))
            ops[node] = dataclasses.replace(node.op, type=type)
    return ops, list(opened.items())


def _is_learnt_from(size: Size, symbols: frozenset[Symbol]) -> bool:
    return any(node.op.symbols & symbols for node in ancestors(_definers(symbols_in([size]))))


def _eliminated(node: Node, elimination: Elimination, edits: Sequence[Edit]) -> Op:
    def rewritten(size: Size) -> Size:
        if (value := elimination(size)) is not None:
            return value
        places = {symbol: place for edit in edits for symbol, place in edit.places.items()}
        missing = [symbol for symbol in symbols_in([size]) if elimination(from_atom(symbol)) is None]
        listed = sorted(
            f"{symbol.name!r} ({places[symbol]})" if symbol in places else repr(symbol.name) for symbol in missing
        )
        raise GraphError(
            f"{node} needs the size {' and '.join(listed)}, which does not follow from the graph's inputs; "
            "keep the input that it comes from, give its name to an axis of another input, or cut elsewhere"
        )

    return node.op.map_sizes(rewritten)


def _apply(ops: dict[Node, Op], order: Sequence[Node]) -> None:
    """Give nodes their new ops. One that the part which was cut off also reads is copied, so that part stays whole."""
    affected = _with_readers(set(ops), order, and_followers=True)
    inside = set(order)
    edited = _with_readers({node for node in order if node.edits and node.sources}, order)
    shared: set[Node] = set()
    for node in reversed(order):
        if node in affected and node not in edited and not isinstance(node.op, Parameter):
            readers = [reader.node for value in node.outputs for reader in value.consumers]
            if any(reader not in inside or reader in shared for reader in readers):
                shared.add(node)

    copies: dict[Output, Output] = {}
    renewed: dict[Symbol, Size] = {}
    changed: list[Node] = []
    old_types: list[tuple[Tensor, Type]] = []
    with ExitStack() as undo:
        undo.callback(_restore, old_types)
        for node in filter(affected.__contains__, order):
            op = ops.get(node, node.op).with_sizes(renewed)
            sources = [copies.get(source, source) for source in node.sources]
            if node in shared:
                for old, new in zip(node.outputs, _copy(node, op, sources).outputs, strict=True):
                    copies[old] = new
                    if op.opaque:
                        bind_symbols(old.type, new.type, renewed)
                continue
            _set_op(node, op, undo)
            for index, source in enumerate(sources):
                undo.callback(node.connect, index, node.sources[index])
                node.connect(index, source)
            changed.append(node)
        infer_again(changed, old_types)
        undo.pop_all()


def _copy(node: Node, op: Op, sources: Sequence[Output]) -> Node:
    with originating(node.origins):
        copy = Node(op, sources)
    copy.rt_info, copy.input_info = dict(node.rt_info), {index: dict(info) for index, info in node.input_info.items()}
    for old, new in zip(node.tensors, copy.tensors, strict=True):
        new.names, new.rt_info = list(old.names), dict(old.rt_info)
    return copy


def _set_op(node: Node, op: Op, undo: ExitStack) -> None:
    undo.callback(setattr, node, "op", node.op)
    undo.callback(setattr, node, "after", node.after)
    node.op, node.after = op, _definers(op.symbols)


def _restore(old_types: Sequence[tuple[Tensor, Type]]) -> None:
    for tensor, type in old_types:
        tensor.type = type


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except (ShapeError, Undecided) as error:
        raise ShapeError(f"{what} is refused, and the graph is unchanged. {error}") from None


def _with_readers(nodes: set[Node], order: Iterable[Node], *, and_followers: bool = False) -> set[Node]:
    """`nodes`, and all in `order` that depend on their values, or with `and_followers` on their sizes too."""
    found = set(nodes)
    for node in order:
        if any(source.node in found for source in node.sources) or (and_followers and not found.isdisjoint(node.after)):
            found.add(node)
    return found


def _places(nodes: Iterable[Node]) -> dict[Symbol, str]:
    places: dict[Symbol, str] = {}
    for node in nodes:
        if isinstance(node.op, Parameter) or node.op.opaque:
            owner = f"input {node.op.label!r}" if isinstance(node.op, Parameter) else f"the result of {node}"
            for value in node.outputs:
                for axis, size in enumerate(_shape(value)):
                    if (symbol := as_symbol(size)) is not None:
                        places.setdefault(symbol, f"axis {axis} of {owner}")
    return places


def _edits(nodes: Iterable[Node]) -> list[Edit]:
    return list(dict.fromkeys(edit for node in nodes for edit in node.edits))


def _definers(symbols: Iterable[Symbol]) -> list[Node]:
    return [node for symbol in symbols for node in symbol.definers]


def _parameters(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if isinstance(node.op, Parameter)]


def _axes(inputs: Iterable[Node]) -> set[Symbol]:
    """The symbols that feeding these inputs gives a value."""
    return {symbol for node in inputs for size in _shape(node.output()) if (symbol := as_symbol(size)) is not None}


def _shape(value: Output) -> Shape:
    return value.type.shape if isinstance(value.type, TensorType) else ()
