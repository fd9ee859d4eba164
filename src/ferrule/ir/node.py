"""Nodes, the ops that they apply, and the handles of their inputs and outputs."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, total_ordering
from importlib import import_module
from typing import Any, ClassVar, NoReturn, Self

from ferrule.errors import GraphError, ShapeError
from ferrule.forking import no_fork
from ferrule.ir.partial_shape import PartialShape
from ferrule.ir.sizes import Call, Shape, Size, Symbol, Undecided, substitute, symbols_in
from ferrule.ir.types import DType, OpaqueType, TensorType, Type, normalized


class _Operators(dict[str, Callable[..., Any]]):
    def __missing__(self, name: str) -> Callable[..., Any]:
        with no_fork():
            import_module("ferrule.ops")
        return dict(self)[name]


# `ops` fills this in, so that handles have operators without this folder knowing any op.
OPERATORS = _Operators()

# Nodes are numbered in the order in which they are built.
next_serial = itertools.count().__next__
_NO_SYMBOLS: frozenset[Symbol] = frozenset()
_origins: ContextVar[tuple[str, ...]] = ContextVar("origins", default=())


@contextmanager
def originating(origins: Iterable[str]) -> Iterator[None]:
    """Nodes built in this block record that they stand for these places in the user's model."""
    token = _origins.set(tuple(origins))
    try:
        yield
    finally:
        _origins.reset(token)


@dataclass(frozen=True)
class Op:
    """What a node computes. Subclasses are frozen dataclasses whose fields are the attributes.

    Fields annotated `Size` or `Shape` may hold symbols, which are replaced when sizes become known.
    """

    # An opaque op takes values of any type, and every symbol in its result types is new and learnt by running it.
    opaque: ClassVar[bool] = False
    # An impure op may give another result each run, so it is neither folded nor merged.
    pure: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def commutative(self) -> bool:
        return False

    def infer(self, *types: Any) -> Type | tuple[Type, ...]:
        """The result types, or a `ShapeError`."""
        raise NotImplementedError

    def evaluate(self, *values: Any) -> Any:
        """The meaning in NumPy: one value, or a tuple if there are several results. Inputs are never written."""
        raise NotImplementedError

    def is_relevant_to_shapes(self, index: int) -> bool:
        """Whether the values of this input decide the shape of a result."""
        return False

    def is_relevant_to_values(self, index: int) -> bool:
        """Whether the values of this input are read, and not only its shape."""
        return True

    def revealed(self, types: Sequence[Type]) -> frozenset[Symbol]:
        return symbols_in(size for type in types if isinstance(type, TensorType) for size in type.shape)

    def __call__(self, *inputs: Output) -> Output:
        return Node(self, inputs).output()

    @classmethod
    @cache
    def _size_fields(cls) -> tuple[str, ...]:
        return tuple(f.name for f in dataclasses.fields(cls) if f.type in ("Size", "Shape", Size, Shape))

    @property
    def symbols(self) -> frozenset[Symbol]:
        if not (names := self._size_fields()):
            return _NO_SYMBOLS
        values = [getattr(self, name) for name in names]
        return symbols_in(size for value in values for size in (value if isinstance(value, tuple) else (value,)))

    def with_sizes(self, values: Mapping[Symbol, Size], memo: dict[Call, Size] | None = None) -> Self:
        return self.map_sizes(lambda size: substitute(size, values, memo))

    def map_sizes(self, function: Callable[[Size], Size]) -> Self:
        changes: dict[str, Any] = {}
        for name in self._size_fields():
            old = getattr(self, name)
            if (new := tuple(map(function, old)) if isinstance(old, tuple) else function(old)) != old:
                changes[name] = new
        return dataclasses.replace(self, **changes) if changes else self


@dataclass(eq=False, slots=True)
class Tensor:
    """The description of one result of a node, shared by all who read it."""

    type: Type
    names: list[str] = field(default_factory=list)
    rt_info: dict[str, Any] = field(default_factory=dict)
    # Weak, so that a node nobody holds stops counting as a consumer.
    readers: dict[tuple[int, int], weakref.ref[Node]] = field(default_factory=dict, repr=False)


class Node:
    """One application of an op. Its result types are inferred when it is built, so a node is always valid."""

    __slots__ = (
        "__weakref__",
        "after",
        "edits",
        "input_info",
        "op",
        "origins",
        "rt_info",
        "serial",
        "sources",
        "tensors",
    )

    def __init__(self, op: Op, sources: Sequence[Output] = ()) -> None:
        self.op = op
        self.sources = list(sources)
        self.serial = next_serial()
        self.origins = _origins.get()
        self.rt_info: dict[str, Any] = {}
        self.input_info: dict[int, dict[str, Any]] = {}
        self.edits: tuple[Any, ...] = ()  # What `editing` recorded when it moved an edge here.
        self.tensors = [Tensor(type) for type in self.infer()]
        # Nodes that must run first although no value flows from them: they reveal a size that the op mentions.
        self.after: list[Node] = [node for symbol in op.symbols for node in symbol.definers]
        if op.opaque:
            for symbol in self.defined_symbols():
                symbol.definers[:] = [self]
        for index, source in enumerate(self.sources):
            source.tensor.readers[self.serial, index] = weakref.ref(self)

    def infer(self) -> tuple[Type, ...]:
        for source in self.sources:
            if not isinstance(source, Output):
                refuse_handle_comparison(source)
                raise ShapeError(f"{self.op.name} takes graph values, not {type(source).__name__}; use constant()")
        types = [source.type for source in self.sources]
        if not self.op.opaque and any(isinstance(type, OpaqueType) for type in types):
            raise Undecided(f"{self} needs tensors of known rank")
        try:
            result = self.op.infer(*types)
        except ShapeError as error:
            lines = [f"  input {i}  {source.type}  from {source.node}" for i, source in enumerate(self.sources)]
            raise ShapeError("\n".join([f"{self}: {error}", *lines])) from None
        return tuple(map(normalized, result)) if isinstance(result, tuple) else (normalized(result),)

    def defined_symbols(self) -> frozenset[Symbol]:
        """For an opaque op, the sizes that are learnt by running it."""
        return self.op.revealed([tensor.type for tensor in self.tensors])

    @property
    def inputs(self) -> list[Input]:
        return [Input(self, index) for index in range(len(self.sources))]

    @property
    def outputs(self) -> list[Output]:
        return [Output(self, index) for index in range(len(self.tensors))]

    def input(self, index: int = 0) -> Input:
        if not 0 <= index < len(self.sources):
            raise GraphError(f"{self} has {len(self.sources)} inputs, so there is no input {index}")
        return Input(self, index)

    def output(self, index: int = 0) -> Output:
        if not 0 <= index < len(self.tensors):
            raise GraphError(f"{self} has {len(self.tensors)} outputs, so there is no output {index}")
        return Output(self, index)

    def connect(self, index: int, source: Output) -> None:
        """Move one edge with no checks. The caller knows that the type is the same and that no cycle results."""
        self.sources[index].tensor.readers.pop((self.serial, index), None)
        self.sources[index] = source
        source.tensor.readers[self.serial, index] = weakref.ref(self)

    def __repr__(self) -> str:
        return f"{self.op.name} ({self.origins[0]})" if self.origins else self.op.name


@total_ordering
class _Handle:
    """A node and a position on it. Handles order by when the node was built, then by position."""

    __slots__ = ("index", "node")

    def __init__(self, node: Node, index: int) -> None:
        self.node, self.index = node, index

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.node is other.node and self.index == other.index

    def __lt__(self, other: Self) -> bool:
        if type(other) is not type(self):
            raise TypeError("`<` orders handles of one kind; to compare tensors use ferrule.ops.less")
        return (self.node.serial, self.index) < (other.node.serial, other.index)

    def __hash__(self) -> int:
        # No number hashes this high, so a dict never compares a value with one, which would build a node.
        return self.node.serial * 31 + self.index + (1 << 62)

    @property
    def tensor(self) -> Tensor:
        raise NotImplementedError

    @property
    def type(self) -> Type:
        return self.tensor.type

    @property
    def element_type(self) -> DType:
        dtype = self.tensor.type.dtype
        if dtype is None:
            raise Undecided(f"the element type of {self!r} is not known yet")
        return dtype

    @property
    def dtype(self) -> DType:
        return self.element_type

    @property
    def shape(self) -> Shape:
        """A size for each axis: an integer or a symbolic expression."""
        type = self.tensor.type
        if isinstance(type, OpaqueType):
            raise Undecided(f"the rank of {self!r} is not known yet")
        return type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def partial_shape(self) -> PartialShape:
        return PartialShape.of(self.type)

    @property
    def static_shape(self) -> tuple[int, ...]:
        return self.partial_shape.to_shape()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.index} of {self.node}: {self.type}>"


class Input(_Handle):
    """The place where a node reads a value. It always shows the graph as it is now."""

    __slots__ = ()

    @property
    def source(self) -> Output:
        return self.node.sources[self.index]

    @property
    def tensor(self) -> Tensor:
        return self.source.tensor

    @property
    def rt_info(self) -> dict[str, Any]:
        return self.node.input_info.setdefault(self.index, {})

    @property
    def is_relevant_to_shapes(self) -> bool:
        return self.node.op.is_relevant_to_shapes(self.index)

    @property
    def is_relevant_to_values(self) -> bool:
        return self.node.op.is_relevant_to_values(self.index)

    def replace_source_output(self, source: Output) -> None:
        """Read `source` instead, and infer types again downstream. If that fails, nothing changes."""
        from ferrule.ir.editing import move_readers

        move_readers(self.source, [self], source)


class _HandleComparison(float):
    """The result of comparing two values as handles. It is true or false, but cannot be mistaken for a mask.

    A bool would pass for data, and so would any kind of int in `1.0 - (a == b)`. A float's truth is as quick to test.
    """

    __slots__ = ()
    __array_ufunc__ = None

    def __repr__(self) -> str:
        return repr(bool(self))

    def refuse(self, *_: Any) -> NoReturn:
        raise ShapeError(
            "comparing two graph values with `==`, `<` and so on compares their handles, not their elements; "
            "for a tensor use ops.equal, ops.less and so on, and for a number use bool()"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = refuse
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __neg__ = __invert__ = refuse
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __getitem__ = refuse
    dtype = shape = rank = type = node = property(refuse)


_TRUE, _FALSE = _HandleComparison(1), _HandleComparison(0)


def refuse_handle_comparison(value: object) -> None:
    if isinstance(value, _HandleComparison):
        value.refuse()


def _operator(name: str, swapped: bool = False) -> Callable[[Output, Any], Output]:
    return lambda self, other: OPERATORS[name](*((other, self) if swapped else (self, other)))


def _ordering(name: str) -> Callable[[Output, Any], Any]:
    holds = getattr(operator, name)

    def compare(self: Output, other: Any) -> Any:
        if isinstance(other, Output):
            return _TRUE if holds((self.node.serial, self.index), (other.node.serial, other.index)) else _FALSE
        return NotImplemented if isinstance(other, _Handle) else OPERATORS[name](self, other)

    return compare


class Output(_Handle):
    """A value in a graph: one result of a node. Arithmetic on it builds more nodes."""

    __slots__ = ()
    __array_ufunc__ = None  # So that `array * output` comes here and is not looped over by NumPy.

    @property
    def tensor(self) -> Tensor:
        return self.node.tensors[self.index]

    @property
    def op(self) -> Op:
        return self.node.op

    @property
    def rt_info(self) -> dict[str, Any]:
        return self.tensor.rt_info

    @property
    def consumers(self) -> list[Input]:
        """A snapshot of the inputs that read this value, in order."""
        readers = self.tensor.readers
        found = []
        for key in sorted(readers):
            if (node := readers[key]()) is None:
                del readers[key]
            else:
                found.append(Input(node, key[1]))
        return found

    def named(self, name: str) -> Output:
        """Give the value a name by which `compile(outputs=...)` can ask for it."""
        self.tensor.names.append(name)
        return self

    def replace(self, replacement: Output) -> None:
        """Move every consumer to `replacement`, with this value's names and rt_info. If that fails, nothing changes."""
        from ferrule.ir.editing import move_readers

        if replacement != self:
            move_readers(self, self.consumers, replacement, with_sizes=True)
            hand_over(self, replacement)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lt__, __le__, __gt__, __ge__ = map(_ordering, ["lt", "le", "gt", "ge"])  # type: ignore[assignment]
    __getitem__ = _operator("getitem")
    __iter__ = None  # Python would otherwise iterate by subscripting, without end on a symbolic size.
    __hash__ = _Handle.__hash__

    def __eq__(self, other: object) -> Any:
        """Two values compare as handles, since dicts, lists and `in` rely on it. With data the result is a tensor."""
        if isinstance(other, Output):
            return _TRUE if self.node is other.node and self.index == other.index else _FALSE
        return OPERATORS["eq"](self, other)

    def __ne__(self, other: object) -> Any:
        if isinstance(other, Output):
            return _FALSE if self.node is other.node and self.index == other.index else _TRUE
        return OPERATORS["ne"](self, other)

    def __neg__(self) -> Output:
        return OPERATORS["neg"](self)

    def __pos__(self) -> Output:
        return OPERATORS["pos"](self)

    def __abs__(self) -> Output:
        return OPERATORS["abs"](self)

    def __invert__(self) -> Output:
        return OPERATORS["invert"](self)

    def _refuse_elements(self, *_: Any, **__: Any) -> Any:
        raise TypeError(
            f"{self!r} has no truth value or elements until the graph runs; choose with ops.where, join conditions "
            "with `&` and `|`, compute with ferrule.ops, and test for a missing value with `is None`"
        )

    __bool__ = __int__ = __float__ = __contains__ = __array__ = _refuse_elements


def hand_over(old: Output, new: Output) -> None:
    """Pass names and annotations to the value that stands in for `old`. Its own entries win."""
    new.tensor.names += old.tensor.names
    old.tensor.names = []
    new.tensor.rt_info.update(old.rt_info | new.rt_info)
    new.node.rt_info.update(old.node.rt_info | new.node.rt_info)


def ancestors(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """`roots` and all that they depend on, each after its dependencies. The walk does not enter `known` nodes."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack += [(source.node, False) for source in reversed(node.sources)]
            if node.after:
                stack += [(other, False) for other in node.after]
    return order


def rewire(inputs: Sequence[Input], source: Output, changed: Sequence[Node]) -> None:
    """Connect all of `inputs` to `source`, or none of them. The `changed` nodes infer their types again too."""
    upstream = set(ancestors([source.node]))
    for handle in inputs:
        if handle.node in upstream:
            raise GraphError(
                f"{source.node} depends on {handle.node}, so feeding it there would make a cycle; "
                "to insert a node, take the consumers first and rewire them one by one"
            )
    old_sources = [handle.source for handle in inputs]
    old_types: list[tuple[Tensor, Type]] = []
    for handle in inputs:
        handle.node.connect(handle.index, source)
    try:
        retyped = [h.node for h, old in zip(inputs, old_sources, strict=True) if old.type != source.type]
        infer_again([*retyped, *changed], old_types)
    except BaseException as error:
        for tensor, old_type in old_types:
            tensor.type = old_type
        for handle, old in zip(inputs, old_sources, strict=True):
            handle.node.connect(handle.index, old)
        if isinstance(error, ShapeError | Undecided):
            raise ShapeError(f"reading {source.type} there is refused, and the graph is unchanged. {error}") from None
        raise


def descendants(roots: Sequence[Node]) -> set[Node]:
    downstream, stack = set(roots), list(roots)
    while stack:
        readers = {reader.node for output in stack.pop().outputs for reader in output.consumers} - downstream
        downstream |= readers
        stack += readers
    return downstream


def infer_again(changed: list[Node], old_types: list[tuple[Tensor, Type]]) -> None:
    downstream = descendants(changed)
    for node in ancestors(downstream):
        if node not in downstream:
            continue
        types = node.infer()
        if not node.op.opaque:  # Other nodes mention an opaque node's symbols, so those stay.
            for tensor, new_type in zip(node.tensors, types, strict=True):
                old_types.append((tensor, tensor.type))
                tensor.type = new_type
