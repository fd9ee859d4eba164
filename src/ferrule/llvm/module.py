"""Writes an LLVM module of several functions, for an object file that the system's linker takes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ferrule.ir.types import INT32, INT64
from ferrule.llvm.builder import Builder, Index, Pointer, Value
from ferrule.llvm.linker import STUB_BYTES, without_stubs
from ferrule.llvm.target import Target
from ferrule.runtime.image import Image

Argument = Index | Pointer | str
_ESCAPES = [f"\\{byte:02X}" for byte in range(256)]


def _own(name: str) -> str:
    """No C program can spell it."""
    return f"ferrule.{name}"


def _bytes(content: bytes) -> str:
    return f'[{len(content)} x i8] c"{"".join([_ESCAPES[byte] for byte in content])}"'


class Function(Builder):
    """Both 64-bit Linux conventions pass pointers and integers in the same registers, so here all are int64."""

    def __init__(self, module: Module, arguments: int) -> None:
        super().__init__(module.target, arguments)
        self.module = module

    def words(self, address: Value) -> Pointer:
        return self.pointer(address, INT64)

    def local(self, words: int) -> Pointer:
        return Pointer(self, INT64, self.name(f"alloca [{words} x i64], align 16", self.entry))

    def symbol(self, name: str) -> Pointer:
        """Where a constant or a function of the module lies."""
        return Pointer(self, INT64, f"@{_own(name)}")

    def libc_address(self, name: str) -> Value:
        self.declarations[f"declare void @{name}()"] = None
        return Pointer(self, INT64, f"@{name}").address()

    def word(self, argument: Argument) -> Value:
        """A string becomes the address of its text."""
        if isinstance(argument, str):
            argument = self.symbol(self.module.string(argument))
        return argument.address() if isinstance(argument, Pointer) else self.value(argument)

    def own(self, name: str, *arguments: Argument) -> Value:
        return self.call(_own(name), (INT64, 1), *map(self.word, arguments))

    def libc(self, name: str, *arguments: Argument, returns_int: bool = False, fixed: int | None = None) -> Value:
        """A function with a variable number of arguments has `fixed` ones."""
        values, result = list(map(self.word, arguments)), INT32 if returns_int else INT64
        kinds = ", ".join(["i64"] * len(values) if fixed is None else [*["i64"] * fixed, "..."])
        self.declarations[f"declare i{8 * result.itemsize} @{name}({kinds})"] = None
        call = f"call i{8 * result.itemsize} ({kinds}) @{name}({', '.join(map(str, values))})"
        return self.emit(result, 1, call).to(INT64)

    def give(self, result: Index) -> None:
        self.finish(result, self.constant(True, bool))


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.definitions: dict[str, str] = {}
        self.declarations: dict[str, str] = {}
        self.strings: dict[str, str] = {}

    def text(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.definitions]
        return "\n".join([*self.definitions.values(), *declared, ""])

    @contextmanager
    def function(self, name: str, arguments: int, is_exported: bool = False) -> Iterator[Function]:
        yield (function := Function(self, arguments))
        name = name if is_exported else _own(name)
        self.definitions[name] = function.definition(f"{'' if is_exported else 'internal '}i64 @{name}")
        self.declarations.update({re.split("[@(]", text)[1]: text for text in function.declarations})

    def constant(self, name: str, content: bytes, alignment: int = 8) -> None:
        self.definitions[_own(name)] = f"@{_own(name)} = private constant {_bytes(content)}, align {alignment}"

    def string(self, text: str) -> str:
        if text not in self.strings:
            self.strings[text] = f"string{len(self.strings)}"
            self.constant(self.strings[text], text.encode() + b"\0", 1)
        return self.strings[text]

    def image(self, name: str, image: Image) -> None:
        """Linked code, as it is. Only its stubs are new: each jumps to its import, for the system's linker to find.

        The code is the *prologue data* of the first stub, since llvmlite has no assembler for other processors.
        """
        # Arm code finds its constants by the page.
        alignment, prologue = 4096 if self.target.is_arm else 64, f" prologue {_bytes(without_stubs(image))}"
        for number, goal in enumerate(image.imports or [None]):
            own = _own(f"{name}.{goal}" if number else name)
            body = "unreachable" if goal is None else f"musttail call void @{goal}()\nret void"
            placing = f'section ".text.{_own(name)}" align {STUB_BYTES if number else alignment}'
            head = f'define internal void @{own}() nounwind "no-builtins" {placing}{"" if number else prologue}'
            self.definitions[own] = f"{head} {{\n{body}\n}}"
        for goal in image.imports:
            self.declarations.setdefault(goal, f"declare void @{goal}()")
