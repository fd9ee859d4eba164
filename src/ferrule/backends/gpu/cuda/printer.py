"""A kernel as LLVM IR for the NVPTX target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule.backends.gpu.builder import GpuBuilder
from ferrule.backends.gpu.cuda import library
from ferrule.backends.gpu.target import GpuTarget
from ferrule.errors import LimitError
from ferrule.ir import DType
from ferrule.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64
from ferrule.llvm.builder import Builder, Index, Pointer, Value, type_name

KERNEL_NAME = "run"
# A kernel's arguments may fill 4 KB.
MAX_ARGUMENTS = 512
GLOBAL, SHARED = 1, 3
# The most bytes that a thread moves at once. Every allocation starts on such a boundary.
ALIGNMENT = 16


class Place(Pointer):
    """A pointer into one of the card's memories. If `is_aligned`, each vector lies at a multiple of its own size."""

    __slots__ = ("is_aligned", "space")

    def __init__(self, builder: Builder, dtype: Any, text: str, space: int, is_aligned: bool = False) -> None:
        super().__init__(builder, dtype, text)
        self.space, self.is_aligned = space, is_aligned

    def __str__(self) -> str:
        return f"ptr addrspace({self.space}) {self.text}"

    def __add__(self, offset: Index) -> Place:
        return Place(self.builder, self.dtype, super().__add__(offset).text, self.space, self.is_aligned)

    def of(self, dtype: Any) -> Place:
        return Place(self.builder, dtype, self.text, self.space, self.is_aligned)

    def _alignment(self, lanes: int) -> int:
        return min(self.dtype.itemsize * (lanes if self.is_aligned else 1), ALIGNMENT)

    def load(self, lanes: int = 1) -> Value:
        kind = type_name(self.dtype, lanes)
        return self.builder.emit(self.dtype, lanes, f"load {kind}, {self}, align {self._alignment(lanes)}")

    def store(self, value: Any) -> None:
        if isinstance(value, Value) and value.dtype == self.dtype:
            self.builder.line(f"store {value}, {self}, align {self._alignment(value.lanes)}")
        else:
            super().store(value)


def aligned(pointer: Pointer) -> Place:
    assert isinstance(pointer, Place)
    return Place(pointer.builder, pointer.dtype, pointer.text, pointer.space, is_aligned=True)


class PtxBuilder(GpuBuilder):
    target: GpuTarget

    def __init__(self, target: GpuTarget) -> None:
        super().__init__(target)
        self.parameters: list[str] = []

    def text(self) -> str:
        if len(self.parameters) > MAX_ARGUMENTS:
            raise LimitError(f"a kernel needs {len(self.parameters)} arguments, and CUDA allows {MAX_ARGUMENTS}")
        # Told the group's size, the driver's compiler leaves each thread few enough registers for it to launch.
        attributes = f'convergent nounwind "no-builtins" "nvvm.maxntid"="{self.group}"'
        header = f"define ptx_kernel void @{KERNEL_NAME}({', '.join(self.parameters)}) {attributes} {{"
        return "\n".join([header, *self.entry, *self.lines, "ret void", "}", *self.declarations, ""])

    def _parameter(self, kind: str) -> str:
        self.parameters.append(f"{kind} %a{len(self.parameters)}")
        return f"%a{len(self.parameters) - 1}"

    def pointer_argument(self, dtype: DType) -> Pointer:
        return Place(self, dtype, self._parameter(f"ptr addrspace({GLOBAL})"), GLOBAL)

    def size_argument(self) -> Value:
        return Value(self, INT64, 1, self._parameter("i64"))

    def group_id(self) -> Value:
        return self.call("llvm.nvvm.read.ptx.sreg.ctaid.x", (INT32, 1)).to(INT64)

    def local_id(self) -> Value:
        return self.call("llvm.nvvm.read.ptx.sreg.tid.x", (INT32, 1)).to(INT64)

    def local_array(self, dtype: DType, count: int) -> Pointer:
        name, kind = f"@shared_{self.label()}", f"[{max(count, 1)} x {type_name(dtype)}]"
        self.declarations[f"{name} = internal addrspace({SHARED}) global {kind} undef, align 16"] = None
        return Place(self, dtype, name, SHARED)

    def private_array(self, dtype: DType, count: int) -> Pointer:
        return Pointer(self, dtype, self.name(f"alloca [{count} x {type_name(dtype)}], align 16", self.entry))

    def barrier(self) -> None:
        self.call("llvm.nvvm.barrier.cta.sync.aligned.all", None, self.constant(0, INT32))

    def claim(self, flag: Pointer) -> Value:
        pair = self.name(f'cmpxchg {flag}, i32 0, i32 1 syncscope("device") monotonic monotonic, align 4')
        return self.emit(BOOL, 1, f"extractvalue {{i32, i1}} {pair}, 1")

    def either(self, condition: Value, then: Pointer, otherwise: Pointer) -> Pointer:
        return Place(self, then.dtype, super().either(condition, then, otherwise).text, GLOBAL)

    def finish(self, result: Index, condition: Value) -> None:
        label = self.label()
        self.line(f"br {condition}, label %{label}, label %{label}.end\n{label}:\nret void\n{label}.end:")

    def emit(self, dtype: DType, lanes: int, instruction: str) -> Value:
        """The count of a 64-bit shift is hidden from LLVM 22, which drops a test of it and reads only its low half."""
        if dtype.itemsize == 8 and instruction.startswith(("shl ", "lshr ")):
            start, _, count = instruction.rpartition(", ")
            if count.startswith("%"):
                counts = Value(self, dtype, lanes, count)
                hidden = [
                    self.assembly("mov.b64 $0, $1;", [dtype], counts.lane(n), memory=False)[0] for n in range(lanes)
                ]
                instruction = f"{start}, {self.vector(hidden).text}"
        return super().emit(dtype, lanes, instruction)

    def call(self, name: str, returns: tuple[DType, int] | None, *arguments: Any) -> Any:
        """There is no C library to link, so its functions are written out in place."""
        if name.startswith("llvm."):
            return super().call(name, returns, *arguments)
        dtype = arguments[0].dtype
        function = library.FUNCTIONS[name[:-1] if dtype == FLOAT32 else name]
        return function(*(argument.to(FLOAT64) for argument in arguments)).to(dtype)

    def assembly(self, text: str, results: Sequence[DType], *operands: Value, memory: bool = True) -> list[Value]:
        """An instruction in which `$0`, `$1`, ... are the results and then the operands. It stays where it is put."""
        letters = {"float": "f", "i32": "r", "i64": "l"}
        constraints = ["=" + letters[type_name(dtype)] for dtype in results]
        constraints += [letters[operand.type] for operand in operands] + ["~{memory}"] * memory
        names = [type_name(dtype) for dtype in results]
        kind = f"{{{', '.join(names)}}}" if len(names) > 1 else names[0] if names else "void"
        arguments = ", ".join(map(str, operands))
        call = f'call {kind} asm sideeffect "{text}", "{",".join(constraints)}"({arguments}) convergent'
        if not results:
            self.line(call)
            return []
        if len(results) == 1:
            return [self.emit(results[0], 1, call)]
        together = self.name(call)
        return [self.emit(dtype, 1, f"extractvalue {kind} {together}, {n}") for n, dtype in enumerate(results)]
