"""Writes one LLVM function as text. Python loops unroll; `with` loops run.

An `Index` is a Python integer or a run-time value, so one kernel source serves fixed and open sizes. Variables are
stack slots, which become registers when the function is compiled. No operation carries a fast-math flag.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ferrule.ir import DType
from ferrule.ir.types import BFLOAT16, BOOL, INT32, INT64, UINT8
from ferrule.llvm.target import Target


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype == BFLOAT16:
        name = "bfloat"
    elif dtype.kind == "f":
        name = {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    else:
        name = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def mangled(dtype: DType, lanes: int) -> str:
    """A type as the names of intrinsics spell it."""
    name = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_name(dtype)
    return name if lanes == 1 else f"v{lanes}{name}"


class Value:
    """A scalar or a vector in registers. A scalar or a Python number is spread to fit a vector that it meets.

    `//` and `%` are for indices, which are never negative.
    """

    __slots__ = ("builder", "dtype", "lanes", "text", "type")

    def __init__(self, builder: Builder, dtype: DType, lanes: int, text: str) -> None:
        self.builder, self.dtype, self.lanes, self.text = builder, dtype, lanes, text
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth at compile time")

    @property
    def is_constant(self) -> bool:
        return not self.text.startswith("%")

    def binary(self, instruction: str, other: Any, swap: bool = False) -> Value:
        a, b = self.builder.alike(other, self) if swap else self.builder.alike(self, other)
        return self.builder.emit(a.dtype, a.lanes, f"{instruction} {a}, {b.text}")

    def _arithmetic(self, name: str, other: Any, swap: bool = False) -> Value:
        return self.binary("f" + name if self.dtype.kind == "f" else name, other, swap)

    def _is(self, other: Any, number: int) -> bool:
        return type(other) is int and other == number and self.dtype.kind != "f"

    def __add__(self, other: Any) -> Value:
        return self if self._is(other, 0) else self._arithmetic("add", other)

    def __sub__(self, other: Any) -> Value:
        return self if self._is(other, 0) else self._arithmetic("sub", other)

    def __rsub__(self, other: Any) -> Value:
        return self._arithmetic("sub", other, swap=True)

    def __mul__(self, other: Any) -> Any:
        return 0 if self._is(other, 0) else self if self._is(other, 1) else self._arithmetic("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Value:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: Any) -> Value:
        return self.binary("fdiv", other, swap=True)

    def __floordiv__(self, other: Any) -> Value:
        return self if self._is(other, 1) else self.binary("udiv", other)

    def __rfloordiv__(self, other: Any) -> Value:
        return self.binary("udiv", other, swap=True)

    def __mod__(self, other: Any) -> Any:
        return 0 if self._is(other, 1) else self.binary("urem", other)

    def __rmod__(self, other: Any) -> Value:
        return self.binary("urem", other, swap=True)

    def __neg__(self) -> Value:
        return self.builder.emit(self.dtype, self.lanes, f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __and__(self, other: Any) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Any) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Any) -> Value:
        return self.binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Any) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Any) -> Value:
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", other)

    def _compare(self, relation: str, other: Any) -> Value:
        a, b = self.builder.alike(self, other)
        if a.dtype.kind == "f":
            instruction = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        else:
            instruction = "icmp " + ("" if relation in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u") + relation
        return self.builder.emit(BOOL, a.lanes, f"{instruction} {a}, {b.text}")

    def __lt__(self, other: Any) -> Value:
        return self._compare("lt", other)

    def __le__(self, other: Any) -> Value:
        return self._compare("le", other)

    def __gt__(self, other: Any) -> Value:
        return self._compare("gt", other)

    def __ge__(self, other: Any) -> Value:
        return self._compare("ge", other)

    def equals(self, other: Any) -> Value:
        return self._compare("eq", other)

    def differs(self, other: Any) -> Value:
        return self._compare("ne", other)

    def within(self, extent: Any) -> Value:
        """Whether an index lies in `0 <= self < extent`."""
        a, b = self.builder.alike(self, extent)
        return self.builder.emit(BOOL, a.lanes, f"icmp ult {a}, {b.text}")

    def to(self, dtype: Any) -> Value:
        """The same number in another type. A float that becomes an integer must be in its range."""
        old, new = self.dtype, np.dtype(dtype)
        if type_name(old) == type_name(new):
            return Value(self.builder, new, self.lanes, self.text)
        if new.kind == "b":
            return self.differs(0)
        if old.kind == "f":
            wider = new.itemsize > old.itemsize
            instruction = {"i": "fptosi", "u": "fptoui"}.get(new.kind, "fpext" if wider else "fptrunc")
        elif new.kind == "f":
            instruction = "sitofp" if old.kind == "i" else "uitofp"
        else:
            instruction = "trunc" if new.itemsize < old.itemsize else "sext" if old.kind == "i" else "zext"
        return self.builder.emit(new, self.lanes, f"{instruction} {self} to {type_name(new, self.lanes)}")

    def view(self, dtype: Any) -> Value:
        """The same bits as another type, in as many lanes as they fill."""
        new = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // new.itemsize
        return self.builder.emit(new, lanes, f"bitcast {self} to {type_name(new, lanes)}")

    def lane(self, index: int) -> Value:
        return self if self.lanes == 1 else self.builder.emit(self.dtype, 1, f"extractelement {self}, i32 {index}")

    def pick(self, lanes: Sequence[int | None], other: Value | None = None) -> Value:
        """Chosen lanes. Those of `other` are numbered after this value's, and None is a lane that is never read."""
        if len(lanes) == 1 and other is None:
            return self.lane(lanes[0] or 0)
        numbers = ", ".join("i32 poison" if lane is None else f"i32 {lane}" for lane in lanes)
        chosen = f"<{len(lanes)} x i32> <{numbers}>"
        second = f"{self.type} poison" if other is None else str(other)
        return self.builder.emit(self.dtype, len(lanes), f"shufflevector {self}, {second}, {chosen}")


Index: TypeAlias = int | Value
Case = TypeVar("Case", bound=int)


class Pointer:
    """An address, and the type of the elements there. Adding counts elements."""

    __slots__ = ("builder", "dtype", "text")

    def __init__(self, builder: Builder, dtype: Any, text: str) -> None:
        self.builder, self.dtype, self.text = builder, np.dtype(dtype), text

    def __str__(self) -> str:
        return f"ptr {self.text}"

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = offset.text if isinstance(offset, Value) else int(offset)
        return Pointer(
            self.builder, self.dtype, self.builder.name(f"getelementptr {type_name(self.dtype)}, {self}, i64 {index}")
        )

    def of(self, dtype: Any) -> Pointer:
        return Pointer(self.builder, dtype, self.text)

    def address(self) -> Value:
        return self.builder.emit(INT64, 1, f"ptrtoint {self} to i64")

    def load(self, lanes: int = 1) -> Value:
        return self.builder.emit(
            self.dtype, lanes, f"load {type_name(self.dtype, lanes)}, {self}, align {self.dtype.itemsize}"
        )

    def store(self, value: Any) -> None:
        value = value if isinstance(value, Value) else self.builder.constant(value, self.dtype)
        assert value.dtype == self.dtype, f"storing {value.dtype} through a pointer to {self.dtype}"
        self.builder.line(f"store {value}, {self}, align {self.dtype.itemsize}")

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Any) -> None:
        (self + offset).store(value)

    # Atomic operations, all sequentially consistent.

    def load_atomic(self) -> Value:
        return self.builder.emit(INT64, 1, f"load atomic i64, {self} seq_cst, align 8")

    def update_atomic(self, operation: str, operand: Index) -> Value:
        """Apply "xchg" or "add", and return the old value."""
        return self.builder.emit(
            INT64, 1, f"atomicrmw {operation} {self}, {self.builder.value(operand)} seq_cst, align 8"
        )

    def swap_if(self, expected: Index, new: Index) -> Value:
        """Store `new` if the value is still `expected`, and return whether it was."""
        pair = self.builder.name(
            f"cmpxchg {self}, {self.builder.value(expected)}, {self.builder.value(new)} seq_cst seq_cst, align 8"
        )
        return self.builder.field(pair, 1)

    def prefetch(self, locality: int = 3, write: bool = False) -> None:
        """Locality 3 asks for the nearest cache, and 2 for the one behind it. Any address is safe."""
        self.builder.call(
            "llvm.prefetch.p0", None, self, *(self.builder.constant(n, INT32) for n in (write, locality, 1))
        )


class Variable:
    def __init__(self, builder: Builder, first: Value) -> None:
        self.builder, self.like = builder, first
        self.slot = builder.name(f"alloca {first.type}", builder.entry)
        self.value = first

    @property
    def value(self) -> Value:
        return self.builder.emit(self.like.dtype, self.like.lanes, f"load {self.like.type}, ptr {self.slot}")

    @value.setter
    def value(self, new: Any) -> None:
        self.builder.line(f"store {self.builder.alike(self.like, new)[1]}, ptr {self.slot}")


class Builder:
    """A function named `main` whose arguments are all 64-bit integers, addresses included, and which returns one."""

    def __init__(self, target: Target, arguments: int) -> None:
        self.target = target
        self.count = 0
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.arguments = [Value(self, INT64, 1, f"%a{index}") for index in range(arguments)]

    def text(self) -> str:
        return "\n".join([self.definition("i64 @main"), *self.declarations, ""])

    def definition(self, head: str) -> str:
        # Without the width attribute LLVM splits 512-bit vectors on processors that it thinks prefer 256.
        attributes = (
            f'nounwind "min-legal-vector-width"="{8 * self.target.vector_bytes}" "no-builtins" "no-stack-arg-probe"'
        )
        header = f"define {head}({', '.join(map(str, self.arguments))}) {attributes} {{"
        return "\n".join([header, *self.entry, *self.lines, "ret i64 0", "}"])

    def line(self, text: str) -> None:
        self.lines.append(text)

    def name(self, instruction: str, lines: list[str] | None = None) -> str:
        self.count += 1
        (self.lines if lines is None else lines).append(f"%v{self.count} = {instruction}")
        return f"%v{self.count}"

    def emit(self, dtype: DType, lanes: int, instruction: str) -> Value:
        return Value(self, dtype, lanes, self.name(instruction))

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """What is built in this block runs once, before everything else."""
        lines, self.lines = self.lines, self.entry
        yield
        self.lines = lines

    # Values

    def constant(self, number: Any, dtype: Any = INT64, lanes: int = 1) -> Value:
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            text = f"0x{struct.unpack('Q', struct.pack('d', float(dtype.type(number))))[0]:016X}"
        elif dtype.kind == "b":
            text = "true" if number else "false"
        else:
            half = 1 << (8 * dtype.itemsize - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return Value(self, dtype, lanes, text if lanes == 1 else f"splat ({type_name(dtype)} {text})")

    def ramp(self, lanes: int) -> Value:
        """The int64 vector 0, 1, 2, ..."""
        return Value(self, INT64, lanes, "0" if lanes == 1 else f"<{', '.join(f'i64 {n}' for n in range(lanes))}>")

    def value(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.constant(index)

    def spread(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1
        if value.is_constant:
            return Value(self, value.dtype, lanes, f"splat ({value})")
        kind = type_name(value.dtype, lanes)
        first = self.name(f"insertelement {kind} poison, {value}, i32 0")
        return self.emit(
            value.dtype, lanes, f"shufflevector {kind} {first}, {kind} poison, <{lanes} x i32> zeroinitializer"
        )

    def vector(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        result = Value(self, scalars[0].dtype, len(scalars), "poison")
        for lane, scalar in enumerate(scalars):
            result = self.emit(result.dtype, result.lanes, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def padded(self, value: Value, lanes: int) -> Value:
        """`value` followed by zeros."""
        if value.lanes == 1:
            return self.vector([value, *[self.constant(0, value.dtype)] * (lanes - 1)])
        zeros = self.constant(0, value.dtype, value.lanes)
        return value if value.lanes == lanes else value.pick([min(n, value.lanes) for n in range(lanes)], zeros)

    def alike(self, *operands: Any, lanes: int = 1) -> list[Value]:
        """Operands in one type and width."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype = values[0].dtype if values else INT64
        lanes = max([lanes, *(value.lanes for value in values)])
        assert all(value.dtype == dtype for value in values), f"mixed types {[value.type for value in values]}"
        return [self.spread(x, lanes) if isinstance(x, Value) else self.constant(x, dtype, lanes) for x in operands]

    def variable(self, first: Index) -> Variable:
        return Variable(self, self.value(first))

    def pointer(self, address: Value, dtype: Any) -> Pointer:
        return Pointer(self, dtype, self.name(f"inttoptr {address} to ptr"))

    def select(self, condition: Value, then: Any, otherwise: Any) -> Value:
        a, b = self.alike(then, otherwise, lanes=condition.lanes)
        return self.emit(a.dtype, a.lanes, f"select {condition}, {a}, {b}")

    def least(self, a: Any, b: Any) -> Any:
        """The smaller; `a` if either is NaN."""
        if not isinstance(a, Value) and not isinstance(b, Value):
            return min(a, b)
        a, b = self.alike(a, b)
        return self.select(b < a, b, a)

    def greatest(self, a: Any, b: Any) -> Any:
        """The larger; `a` if either is NaN."""
        if not isinstance(a, Value) and not isinstance(b, Value):
            return max(a, b)
        a, b = self.alike(a, b)
        return self.select(b > a, b, a)

    def any(self, condition: Value) -> Value:
        if condition.lanes == 1:
            return condition
        return self.call(f"llvm.vector.reduce.or.{mangled(BOOL, condition.lanes)}", (BOOL, 1), condition)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Value:
        """`a * b + c`, rounded once where the processor can."""
        a, b, c = self.alike(a, b, c)
        return self.intrinsic("fmuladd", a, b, c) if a.dtype.kind == "f" else a * b + c

    def field(self, pair: str, number: int) -> Value:
        """Part of the result of an instruction that gives an int64 and a flag."""
        return self.emit(BOOL if number else INT64, 1, f"extractvalue {{i64, i1}} {pair}, {number}")

    # Calls

    def call(self, name: str, returns: tuple[DType, int] | None, *arguments: Value | Pointer) -> Any:
        result = "void" if returns is None else type_name(*returns)
        types = ", ".join(argument.type if isinstance(argument, Value) else "ptr" for argument in arguments)
        self.declarations[f"declare {result} @{name}({types})"] = None
        instruction = f"call {result} @{name}({', '.join(map(str, arguments))})"
        return self.line(instruction) if returns is None else self.emit(*returns, instruction)

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """One whose result has the type of its first argument."""
        first = arguments[0]
        return self.call(f"llvm.{name}.{mangled(first.dtype, first.lanes)}", (first.dtype, first.lanes), *arguments)

    def call_address(self, address: Value, *arguments: Index | Pointer) -> Value:
        """Call another function of this builder's kind."""
        values = [x.address() if isinstance(x, Pointer) else self.value(x) for x in arguments]
        return self.emit(INT64, 1, f"call i64 {self.pointer(address, UINT8).text}({', '.join(map(str, values))})")

    # Control

    def label(self) -> str:
        self.count += 1
        return f"b{self.count}"

    @contextmanager
    def when(self, condition: Value | bool, rarely: bool = False) -> Iterator[None]:
        if isinstance(condition, bool):
            condition = self.constant(condition, BOOL)
        label = self.label()
        weights = ', !prof !{!"branch_weights", i32 1, i32 100000}' if rarely else ""
        self.line(f"br {condition}, label %{label}, label %{label}.end{weights}\n{label}:")
        yield
        self.line(f"br label %{label}.end\n{label}.end:")

    def cases(self, selector: Value, numbers: Sequence[Case]) -> Iterator[Case]:
        """What is built for each number runs only if `selector` is that number."""
        label = self.label()
        arms = " ".join(f"i64 {int(number)}, label %{label}.{int(number)}" for number in numbers)
        self.line(f"switch {selector}, label %{label}.end [{arms}]")
        for number in numbers:
            self.line(f"{label}.{int(number)}:")
            yield number
            self.line(f"br label %{label}.end")
        self.line(f"{label}.end:")

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop that `leave` ends. Yields the name to pass there."""
        label = self.label()
        self.line(f"br label %{label}\n{label}:")
        yield label
        self.line(f"br label %{label}\n{label}.end:")

    def leave(self, loop: str, condition: Value) -> None:
        label = self.label()
        self.line(f"br {condition}, label %{loop}.end, label %{label}\n{label}:")

    def finish(self, result: Index, condition: Value) -> None:
        """Return from the function if `condition` holds."""
        label = self.label()
        self.line(
            f"br {condition}, label %{label}, label %{label}.end\n{label}:\nret {self.value(result)}\n{label}.end:"
        )

    @contextmanager
    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Any]:
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        counter = self.variable(start)
        with self.forever() as loop:
            index = counter.value
            self.leave(loop, index >= stop)
            yield index
            counter.value = index.binary("add nsw", step)
