"""Scripts: scalar or irregular kernels, written as plain Python and compiled for any CPU target.

A script's statements are walked once. What involves only Python objects and sizes is worked out then, and what involves
an element of an array becomes code. The subset:

    for i in range(...), while, if, break, continue     run in the kernel; an `if` on a Python value picks one side
    for x in a_tuple                                    is unrolled
    for i, j in parallel(a, b, cost=cycles)             is shared among threads; a kernel has exactly one
    x[i, j], x[i, j : j + 16]                           an element, or a vector along the last axis; nothing is checked
    np.empty(shape, dtype)                              memory that no other thread uses
    assert condition, value                             stops the run with the routine's message, which the integer ends
    min, max, abs, any, len, np.float32(x), a if c else b, and calls of other scripts, which are inlined

Types promote as in NumPy, and a name keeps the type that it first had. `//` and `%` are for what is not negative. Both
sides of `and`, `or` and `a if c else b` are computed.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import itertools
import math
import operator
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from ferrule.codegen import scalar
from ferrule.codegen.emitter import Emitter
from ferrule.codegen.formulas import RowEvaluator
from ferrule.ir import DType, Shape, Size
from ferrule.ir.sizes import Expression, larger, product, smaller
from ferrule.ir.types import BOOL, FLOAT64, INT64, register_type
from ferrule.llvm.builder import Pointer, Value, Variable, type_name
from ferrule.lower.formula import ErrorSite, Formula
from ferrule.lower.routines import RoutineKernel
from ferrule.lower.views import dense_strides
from ferrule.runtime.abi import FAILED_ASSERTION, FAILED_ON_VALUE

# An array of at most this many elements is on the stack, where fixed indices make it registers.
MOST_IN_REGISTERS = 16

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_ON_SIZES = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod)


def parallel(*shape: Size, cost: Size) -> Iterator[tuple[Any, ...]]:
    """Every position in a grid of units, which take about `cost` cycles each and may run in any order."""
    return itertools.product(*map(range, shape))  # type: ignore[arg-type]


class Script:
    """A decorator. The function still runs in Python, on NumPy arrays."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any, **settings: Any) -> Any:
        return self.function(*arguments, **settings)

    @cached_property
    def body(self) -> list[ast.stmt]:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(self.function))).body[0]
        return definition.body

    @cached_property
    def variables(self) -> set[str]:
        """The names that may change. Any other stands for one value."""
        nodes = [node for statement in self.body for node in ast.walk(statement)]
        counters = {name for node in nodes if isinstance(node, ast.For) for name in ast.walk(node.target)}
        stores = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        counts = Counter(node.id for node in stores if node not in counters)
        counts.update(self.function.__code__.co_varnames[: self.function.__code__.co_argcount])
        return {name for name, count in counts.items() if count > 1}

    def emit(self, emitter: Emitter, site: ErrorSite | None, *arguments: Any, **settings: Any) -> Any:
        """An array that is only read may be a `Formula`. One that is written is a `Memory`."""
        bound = inspect.signature(self.function).bind(*arguments, **settings)
        bound.apply_defaults()
        walker = _Walker(self, emitter, site)
        for name, value in bound.arguments.items():
            walker.assign(name, value)
        walker.run(self.body)
        return walker.result


@dataclass(frozen=True)
class Memory:
    pointer: Pointer
    dtype: DType
    shape: Shape
    strides: Shape


class _Walker:
    """One call of a script."""

    def __init__(self, script: Script, emitter: Emitter, site: ErrorSite | None) -> None:
        self.script, self.emitter, self.builder, self.site = script, emitter, emitter.builder, site
        self.names: dict[str, Any] = {}
        # For each loop that the code is in, the labels that `break` and `continue` leave.
        self.loops: list[tuple[str, str]] = []
        self.result: Any = None

    # Statements

    def run(self, statements: Sequence[ast.stmt]) -> None:
        builder = self.builder
        for statement in statements:
            match statement:
                case ast.Assign([target], value):
                    self._store(target, self.value(value))
                case ast.AugAssign(target, op, value):
                    self._store(target, self._binary(op, self.value(target), self.value(value)))
                case ast.If(test, then, otherwise):
                    self._branch(self._truth(test), then, otherwise)
                case ast.While(test, body, []):
                    with builder.forever() as loop:
                        builder.leave(loop, ~self._as(self._truth(test), BOOL))
                        self._trip(loop, body)
                case ast.For(target, items, body, []):
                    self._for(target, items, body)
                case ast.Break() | ast.Continue():
                    builder.leave(self.loops[-1][isinstance(statement, ast.Continue)], self._as(True, BOOL))
                case ast.Assert(test, found):
                    assert self.site is not None, "a routine that asserts needs a message"
                    shown = self._as(0 if found is None else self.value(found), INT64)
                    kind = FAILED_ASSERTION if found is None else FAILED_ON_VALUE
                    self.emitter.fail(~self._as(self._truth(test), BOOL), self.site, shown, kind)
                case ast.Return(ast.expr() as value) if statement is self.script.body[-1]:
                    self.result = self.value(value)
                case ast.Expr(value):
                    self.value(value)
                case _:
                    raise self._refusal(statement)

    def _refusal(self, node: ast.AST) -> SyntaxError:
        return SyntaxError(f"the script {self.script.function.__name__} cannot hold `{ast.unparse(node)}`")

    def _branch(self, truth: Any, then: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        if not isinstance(truth, Value):
            return self.run(then if truth else otherwise)
        with self.builder.when(truth):
            self.run(then)
        if otherwise:
            with self.builder.when(~truth):
                self.run(otherwise)

    def _trip(self, loop: str, body: list[ast.stmt]) -> None:
        with self.builder.forever() as trip:
            self.loops.append((loop, trip))
            self.run(body)
            self.loops.pop()
            self.builder.leave(trip, self._as(True, BOOL))

    def _for(self, target: ast.expr, items: ast.expr, body: list[ast.stmt]) -> None:
        builder, call = self.builder, items if isinstance(items, ast.Call) else None
        function = call and self.value(call.func)
        if call and function is range:
            bounds = [self.value(each) for each in call.args]
            start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
            counter, stop = builder.variable(self._as(start, INT64)), self._as(stop, INT64)
            with builder.forever() as loop:
                index = counter.value
                builder.leave(loop, index <= stop if isinstance(step, int) and step < 0 else index >= stop)
                self._bind(target, index)
                self._trip(loop, body)
                counter.value = index.binary("add nsw", self._as(step, INT64))
        elif call and function is parallel:
            with self.emitter.each_unit(tuple(map(self.value, call.args)), self.value(call.keywords[0].value)) as place:
                self._bind(target, place)
                self._trip("", body)
        else:
            for item in self.value(items):
                self._bind(target, item)
                self.run(body)

    def _bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        else:
            for part, item in zip(target.elts, value, strict=True):  # type: ignore[attr-defined]
                self._bind(part, item)

    def _store(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.assign(name, value)
            case ast.Tuple(parts):
                for part, item in zip(parts, value, strict=True):
                    self._store(part, item)
            case ast.Subscript(array, key):
                memory, (position, lanes) = self.value(array), self._position(key)
                value = self.builder.spread(self._as(value, register_type(memory.dtype)), lanes or 1)
                memory.pointer[self.emitter.offset(position, memory.strides)] = scalar.to_memory(value, memory.dtype)
            case _:
                raise self._refusal(target)

    def assign(self, name: str, value: Any) -> None:
        if name not in self.script.variables or name == "_":
            self.names[name] = value
        elif isinstance(variable := self.names.get(name), Variable):
            if not np.can_cast(found := self._dtype(value), kept := variable.like.dtype, "same_kind") and (
                not isinstance(value, int)
            ):
                raise TypeError(f"{name} is {kept} in the script {self.script.function.__name__}, and gets {found}")
            variable.value = self._as(value, kept)
        else:
            self.names[name] = self.builder.variable(self._as(value, self._dtype(value)))

    # Expressions

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self.names:
                found = self.names[name]
                return found.value if isinstance(found, Variable) else found
            case ast.Name(name):
                space = self.script.function.__globals__
                return space[name] if name in space else getattr(builtins, name)
            case ast.Attribute(owner, name):
                return getattr(self.value(owner), name)
            case ast.Tuple(parts):
                return tuple(map(self.value, parts))
            case ast.BinOp(left, op, right):
                return self._binary(op, self.value(left), self.value(right))
            case ast.Compare(left, ops, others):
                values = [self.value(each) for each in (left, *others)]
                return reduce(self._both, map(self._binary, ops, values, values[1:]))
            case ast.BoolOp(op, parts):
                kind = ast.BitAnd() if isinstance(op, ast.And) else ast.BitOr()
                return reduce(lambda a, b: self._binary(kind, a, b), map(self._truth, parts))
            case ast.UnaryOp(ast.Not(), operand):
                return ~truth if isinstance(truth := self._truth(operand), Value) else not truth
            case ast.UnaryOp(ast.USub() | ast.Invert() as op, operand):
                return -self.value(operand) if isinstance(op, ast.USub) else ~self.value(operand)
            case ast.IfExp(test, then, otherwise):
                if not isinstance(truth := self._truth(test), Value):
                    return self.value(then if truth else otherwise)
                return self.builder.select(truth, *self._alike(self.value(then), self.value(otherwise)))
            case ast.Subscript(owner, key):
                array = self.value(owner)
                return self._load(array, key) if isinstance(array, Formula | Memory) else array[self.value(key)]
            case ast.Call(function, arguments, keywords):
                settings = {str(each.arg): self.value(each.value) for each in keywords}
                return self._call(self.value(function), [self.value(each) for each in arguments], settings)
        raise self._refusal(node)

    def _both(self, a: Any, b: Any) -> Any:
        return self._binary(ast.BitAnd(), a, b)

    def _truth(self, node: ast.expr) -> Any:
        return self._as(value, BOOL) if isinstance(value := self.value(node), Value | Expression) else bool(value)

    def _dtype(self, value: Any) -> DType:
        if isinstance(value, Value | np.generic):
            return value.dtype
        return BOOL if isinstance(value, bool) else FLOAT64 if isinstance(value, float) else INT64

    def _as(self, value: Any, dtype: DType) -> Value:
        value = self.emitter.size(value) if isinstance(value, Expression) else value
        return value.to(dtype) if isinstance(value, Value) else self.builder.constant(value, dtype)

    def _alike(self, *values: Any) -> list[Value]:
        dtype = np.result_type(*(x if type(x) in (int, float) else self._dtype(x) for x in values))
        return self.builder.alike(*(self._as(value, dtype) for value in values))

    def _binary(self, op: ast.AST, a: Any, b: Any) -> Any:
        kinds = (Value,) if isinstance(op, _ON_SIZES) and float not in (type(a), type(b)) else (Value, Expression)
        if isinstance(op, ast.Is | ast.IsNot) or not (isinstance(a, kinds) or isinstance(b, kinds)):
            return _OPERATORS[type(op)](a, b)
        a, b = self._alike(a, b)
        if isinstance(op, ast.Div) and a.dtype.kind != "f":
            a, b = a.to(FLOAT64), b.to(FLOAT64)
        if isinstance(op, ast.Eq | ast.NotEq):
            return a.equals(b) if isinstance(op, ast.Eq) else a.differs(b)
        return _OPERATORS[type(op)](a, b)

    def _position(self, key: ast.expr) -> tuple[list[Any], int | None]:
        """Indices, and the lanes if the last is `start : start + lanes`."""
        parts, lanes = list(key.elts) if isinstance(key, ast.Tuple) else [key], None
        match parts and parts[-1]:
            case ast.Slice(ast.expr() as start, ast.BinOp(same, ast.Add(), count), None) if ast.dump(start) == ast.dump(
                same
            ):
                parts[-1], lanes = start, self.value(count)
        return [x if type(x) is int else self._as(x, INT64) for x in map(self.value, parts)], lanes

    def _load(self, array: Formula | Memory, key: ast.expr) -> Value:
        position, lanes = self._position(key)
        if len(position) != len(array.shape):
            raise self._refusal(key)
        if isinstance(array, Memory):
            place = array.pointer + self.emitter.offset(position, array.strides)
            return scalar.from_memory(place.load(lanes or 1), array.dtype)
        if not position:
            array, position = array.broadcast((1,)), [0]
        return RowEvaluator(self.emitter, array, position[:-1]).compute(position[-1], lanes or 1)

    def _call(self, function: Any, arguments: list[Any], settings: dict[str, Any]) -> Any:
        builder, is_code = self.builder, any(isinstance(value, Value) for value in arguments)
        if isinstance(function, Script):
            return function.emit(self.emitter, self.site, *arguments, **settings)
        if function is np.empty:
            return self._empty(*arguments)
        if function is len and isinstance(arguments[0], Formula | Memory):
            return arguments[0].shape[0]
        if function in (min, max) and is_code:
            return reduce(builder.least if function is min else builder.greatest, self._alike(*arguments))
        if function in (min, max) and any(isinstance(value, Expression) for value in arguments):
            return reduce(smaller if function is min else larger, arguments)
        if function in (abs, any) and is_code:
            return scalar.compute("absolute", *arguments) if function is abs else builder.any(*arguments)
        if isinstance(function, type) and issubclass(function, np.generic):
            return self._as(arguments[0], np.dtype(function))
        return function(*arguments, **settings)

    def _empty(self, shape: Any, kind: Any) -> Memory:
        shape, dtype = shape if isinstance(shape, tuple) else (shape,), np.dtype(kind)
        stored = scalar.memory_type(dtype)
        if all(isinstance(size, int) for size in shape) and (count := math.prod(shape)) <= MOST_IN_REGISTERS:
            slot = self.builder.name(f"alloca [{count} x {type_name(stored)}]", self.builder.entry)
            return Memory(Pointer(self.builder, stored, slot), dtype, shape, dense_strides(shape))
        return Memory(self.emitter.scratch(stored, product(shape)), dtype, shape, dense_strides(shape))


def emit_routine(kernel: RoutineKernel, emitter: Emitter) -> None:
    results = [Memory(emitter.pointer(x.address), x.dtype, x.shape, x.strides) for x in kernel.written]
    kernel.script.emit(emitter, kernel.site, *kernel.operands, *results, **dict(kernel.settings))
