"""Prints the builder's instructions as OpenCL C 1.2: one statement each, as they are made."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ferrule.backends.gpu.builder import BUILT_IN, GpuBuilder
from ferrule.backends.gpu.opencl.syntax import TYPE, VALUE, Operand, Type, operand, operands, parse_type
from ferrule.backends.gpu.target import GpuTarget
from ferrule.ir import DType
from ferrule.ir.types import BOOL, INT64
from ferrule.llvm.builder import Index, Pointer, Value, type_name

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "udiv": "/", "urem": "%", "sdiv": "/", "srem": "%"},
    **{"fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "lshr": ">>", "ashr": ">>"},
}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CONVERSIONS = ("trunc", "zext", "sext", "fptosi", "fptoui", "sitofp", "uitofp", "fpext", "fptrunc")
_PAIR = re.compile(f"({TYPE}) ({VALUE}), ({VALUE})")

_HEAD = """\
#pragma OPENCL FP_CONTRACT OFF
#if defined(cl_khr_fp64)
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
// Some drivers' own conversions go one lane at a time.
#if defined(__has_builtin)
#if __has_builtin(__builtin_convertvector)
#define CONVERT(type, x) __builtin_convertvector(x, type)
#endif
#endif
#if !defined(CONVERT)
#define CONVERT(type, x) convert_##type(x)
#endif
"""


def program_text(kernels: dict[str, str]) -> str:
    """One source file of printed kernels, each under its name, with the helpers that they use."""
    body = "".join(text.replace(" main(", f" {name}(", 1) for name, text in kernels.items())
    lines = [_HEAD]
    for type, size in sorted(set(re.findall(r"\bloose_([a-z]+\d+)_(\d)", body))):
        lines.append(f"typedef struct __attribute__((packed, aligned({size}))) {{ {type} v; }} loose_{type}_{size};")
    lines.append("#pragma OPENCL FP_CONTRACT ON")
    for type in sorted(set(re.findall(r"\bmultiply_add_(\w+)", body))):
        lines.append(f"{type} multiply_add_{type}({type} a, {type} b, {type} c) {{ return a * b + c; }}")
    return "\n".join([*lines, "#pragma OPENCL FP_CONTRACT OFF", body])


def _converted(name: str, lanes: int, text: str) -> str:
    return f"(({name})({text}))" if lanes == 1 else f"CONVERT({name}, {text})"


def _by_lane(type: Type, function: Callable[..., str], *given: Operand) -> str:
    return type.of_lanes([function(*(each.lane(lane) for each in given)) for lane in range(type.lanes)])


def _binary(opcode: str, a: Operand, b: Operand) -> str:
    type, symbol = a.type, _OPERATORS[opcode.removesuffix(" nsw")]
    if symbol in "/%" and opcode != "fdiv" and type.lanes != type.width:  # A spare lane may hold a zero.
        return _by_lane(type, lambda x, y: _binary(opcode, x, y), a, b)
    if opcode in ("sdiv", "srem", "ashr", "add nsw"):
        text = f"{a.signed} {symbol} {b.signed}"
        return f"({type.name})({text})" if type.lanes == 1 else f"as_{type.name}({text})"
    if type.lanes == 1 and type.bytes < 4:  # C would widen them to a signed int, which must not overflow.
        return f"({type.name})((uint){a} {symbol} (uint){b})"
    return f"{a} {symbol} {b}"


def _conversion(opcode: str, x: Operand, type: Type) -> str:
    if x.type.element == "half":
        return f"vload_half{type.suffix}(0, (const half*)&{x})"
    source = f"-{x}" if x.type.is_mask else x.signed if opcode in ("sext", "sitofp") else x.text
    if opcode in ("sext", "fptosi"):
        return f"as_{type.name}({_converted(type.signed, type.lanes, source)})"
    return _converted(type.name, type.lanes, source)


def _saturated(x: Operand, type: Type, signed: bool) -> str:
    bits = 8 * type.bytes - signed
    highest, lowest = f"{2**bits - 1}UL", f"{2**bits * signed}UL"
    inside = f"({type.signed if signed else type.name}){x}"
    below = f"{x} <= -0x1p{bits}f" if signed else f"{x} <= 0"
    return f"({type.name})({x} != {x} ? 0UL : {x} >= 0x1p{bits}f ? {highest} : {below} ? {lowest} : (ulong){inside})"


def _call(function: str, type: Type, given: list[Operand]) -> str:
    x, sign = given[0], f"(u{type.scalar.signed})1 << {8 * type.bytes - 1}"
    bits = [f"as_u{type.signed}({each})" for each in given]
    if not function.startswith("llvm."):
        name = (function[:-1] if type.element == "float" else function).removeprefix(BUILT_IN)
        return f"{name}({', '.join(map(str, given))})"
    match name := function.split(".")[1]:
        case "fmuladd":
            return f"multiply_add_{type.name}({', '.join(map(str, given))})"
        case "fabs":
            return f"as_{type.name}({bits[0]} & ~({sign}))"
        case "copysign":
            return f"as_{type.name}(({bits[0]} & ~({sign})) | ({bits[1]} & ({sign})))"
        case "floor" | "ceil" | "rint" | "sqrt":
            return f"{name}({x})"
        case "fptosi" | "fptoui":
            return _by_lane(type, lambda lane: _saturated(lane, type.scalar, name == "fptosi"), x)
    raise AssertionError(f"no OpenCL for {function}")


class OpenClBuilder(GpuBuilder):
    def __init__(self, target: GpuTarget) -> None:
        super().__init__(target)
        self.parameters: list[str] = []
        # The address space that each pointer points into. A variable has none.
        self.spaces: dict[str, str] = {}
        self.loops: list[str] = []

    def text(self) -> str:
        size = f"__attribute__((reqd_work_group_size({self.group}, 1, 1)))"
        header = f"__kernel {size} void main({', '.join(self.parameters)}) {{"
        return "\n".join([header, *self.entry, *self.lines, "}", ""])

    def _fresh(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def _define(self, type: str, expression: str) -> str:
        self.lines.append(f"{type} {(name := self._fresh())} = {expression};")
        return f"%{name}"

    def _value(self, dtype: DType, expression: str) -> Value:
        return Value(self, dtype, 1, self._define(parse_type(type_name(dtype)).name, expression))

    def _pointer(self, space: str, element: str, expression: str) -> str:
        name = self._define(f"{space} {element}*", expression)
        self.spaces[name[1:]] = space
        return name

    # What a GPU adds

    def pointer_argument(self, dtype: DType) -> Pointer:
        """OpenCL 1.2 passes whole buffers, so a place is two arguments."""
        name, element = self._fresh(), parse_type(type_name(dtype)).name
        self.parameters += [f"__global uchar* {name}", f"long {name}_at"]
        return Pointer(self, dtype, self._pointer("__global", element, f"(__global {element}*)({name} + {name}_at)"))

    def size_argument(self) -> Value:
        self.parameters.append(f"ulong {(name := self._fresh())}")
        return Value(self, INT64, 1, f"%{name}")

    def group_id(self) -> Value:
        return self._value(INT64, "get_group_id(0)")

    def local_id(self) -> Value:
        return self._value(INT64, "get_local_id(0)")

    def _array(self, space: str, dtype: DType, count: int) -> Pointer:
        name, alignment = self._fresh(), max(self.target.vector_bytes, 16)
        element = parse_type(type_name(dtype)).name
        self.entry.append(f"{space} {element} {name}[{count}] __attribute__((aligned({alignment})));")
        self.spaces[name] = space
        return Pointer(self, dtype, f"%{name}")

    def local_array(self, dtype: DType, count: int) -> Pointer:
        return self._array("__local", dtype, count)

    def private_array(self, dtype: DType, count: int) -> Pointer:
        return self._array("__private", dtype, count)

    def barrier(self) -> None:
        self.lines.append("barrier(CLK_LOCAL_MEM_FENCE);")

    def claim(self, flag: Pointer) -> Value:
        return self._value(BOOL, f"atomic_cmpxchg((volatile __global int*){flag.text[1:]}, 0, 1) == 0")

    # Control

    def _condition(self, condition: Value | bool) -> Operand:
        return operands(str(self.constant(condition, BOOL) if isinstance(condition, bool) else condition))[0]

    @contextmanager
    def when(self, condition: Value | bool, rarely: bool = False) -> Iterator[None]:
        self.lines.append(f"if ({self._condition(condition)}) {{")
        yield
        self.lines.append("}")

    @contextmanager
    def forever(self) -> Iterator[str]:
        self.lines.append("for (;;) {")
        self.loops.append(self.label())
        yield self.loops[-1]
        self.loops.pop()
        self.lines.append("}")

    def leave(self, loop: str, condition: Value) -> None:
        assert loop == self.loops[-1], "only the innermost loop can be left"
        self.lines.append(f"if ({self._condition(condition)}) break;")

    def finish(self, result: Index, condition: Value) -> None:
        self.lines.append(f"if ({self._condition(condition)}) return;")

    def any(self, condition: Value) -> Value:
        mask = self._condition(condition)
        lanes = [f"{mask}.s{lane:x}" for lane in range(condition.lanes)]
        return condition if condition.lanes == 1 else self._value(BOOL, f"({' | '.join(lanes)}) != 0")

    def spread(self, value: Value, lanes: int) -> Value:
        return super().spread(value, lanes) if value.lanes == lanes or value.is_constant else self._of([value], lanes)

    def vector(self, scalars: Any) -> Value:
        return scalars[0] if len(scalars) == 1 else self._of(scalars, len(scalars))

    def _of(self, scalars: list[Value], lanes: int) -> Value:
        type, items = parse_type(type_name(scalars[0].dtype, lanes)), operands(", ".join(map(str, scalars)))
        return Value(self, scalars[0].dtype, lanes, self._define(type.name, type.of_lanes(list(map(str, items)))))

    # Instructions

    def _places(self, type: Type, pointer: Operand) -> list[str]:
        """What to read or assign for a value of `type`: one place for all of it, or one for each lane."""
        if (space := self.spaces.get(pointer.text)) is None:
            return [pointer.text]
        if type.lanes > 1 and type.lanes == type.width:
            return [f"(({space} loose_{type.name}_{type.bytes}*){pointer})->v"]
        return [f"(({space} {type.scalar.name}*){pointer})[{lane}]" for lane in range(type.lanes)]

    def line(self, text: str) -> None:
        assert text.startswith("store "), f"no OpenCL for {text}"
        value, pointer = operands(text)
        places = self._places(value.type, pointer)
        self.lines += [f"{place} = {value if len(places) == 1 else value.lane(n)};" for n, place in enumerate(places)]

    def name(self, instruction: str, lines: list[str] | None = None) -> str:
        opcode, rest = instruction.split(" ", 1)
        if opcode == "alloca":
            self.entry.append(f"{parse_type(rest).name} {(name := self._fresh())};")
            return f"%{name}"
        if opcode == "getelementptr":
            element, (pointer, index) = parse_type(rest.split(",")[0]).name, operands(rest)
            space = self.spaces[pointer.text]
            return self._pointer(space, element, f"({space} {element}*){pointer} + {index.signed}")
        if opcode == "select" and ", ptr " in rest:
            condition, *places = operands(rest)
            then, otherwise = (f"(__global uchar*){place}" for place in places)
            return self._pointer("__global", "uchar", f"{condition} ? {then} : {otherwise}")
        if opcode == "fptrunc" and rest.endswith(("half", "half>")):
            (x,), type = operands(rest), parse_type(rest.split(" to ")[1])
            self.lines.append(f"{type.name} {(name := self._fresh())};")
            self.lines.append(f"vstore_half{type.suffix}_rte({x}, 0, (half*)&{name});")
            return f"%{name}"
        type, expression = self._expression(opcode, rest)
        return self._define(type.name, expression)

    def _expression(self, opcode: str, rest: str) -> tuple[Type, str]:
        if opcode in _OPERATORS or opcode in ("icmp", "fcmp"):
            found = _PAIR.search(rest)
            assert found is not None
            type = parse_type(found[1])
            a, b, modifier = operand(type, found[2]), operand(type, found[3]), rest[: found.start()].strip()
            if opcode in _OPERATORS:
                return type, _binary(f"{opcode} {modifier}".strip(), a, b)
            left, right = (a.signed, b.signed) if modifier[0] == "s" else (a, b)
            result, text = Type("i1", type.lanes), f"{left} {_RELATIONS[modifier[-2:]]} {right}"
            return result, _converted(result.name, type.lanes, text) if result.is_mask and type.bytes != 4 else text
        if opcode == "load":
            type = parse_type(rest.split(",")[0])
            places = self._places(type, operands(rest)[0])
            return type, places[0] if len(places) == 1 else type.of_lanes(places)
        if opcode == "call":
            returned, function, arguments = re.split(r" @|\(", rest, maxsplit=2)
            return parse_type(returned), _call(function, parse_type(returned), operands(arguments))
        x, *others = operands(rest)
        if opcode == "bitcast" or opcode in _CONVERSIONS:
            type = parse_type(rest.split(" to ")[1])
            return type, f"as_{type.name}({x})" if opcode == "bitcast" else _conversion(opcode, x, type)
        if opcode == "fneg":
            return x.type, f"-{x}"
        if opcode == "select":
            type = others[0].type
            condition = _converted(type.signed, type.lanes, x.text) if x.type.is_mask and type.bytes != 4 else x.text
            return type, f"{condition} ? {others[0]} : {others[1]}"
        if opcode == "extractelement":
            return x.type.scalar, x.lane(int(rest.rsplit(" ", 1)[1])).text
        assert opcode == "shufflevector", f"no OpenCL for {opcode}"
        numbers = [int(number) for number in rest.rsplit("<", 1)[1][:-1].replace("i32", "").split(",")]
        type, lanes = Type(x.type.element, len(numbers)), x.type.lanes
        return type, type.of_lanes([(x if n < lanes else others[0]).lane(n % lanes).text for n in numbers])
