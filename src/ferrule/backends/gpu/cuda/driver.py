"""One card behind the interface that the shared run loop uses."""

from __future__ import annotations

import copy
import ctypes
import math
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ferrule.backends.gpu.arrays import GpuArray
from ferrule.backends.gpu.cuda import bindings, dlpack, ptx
from ferrule.backends.gpu.cuda.card import Card, Context, attribute
from ferrule.backends.gpu.cuda.graphs import Function, Graph, Launches
from ferrule.backends.gpu.cuda.memory import Block, Pool, Transfers
from ferrule.backends.gpu.cuda.printer import ALIGNMENT, KERNEL_NAME, PtxBuilder
from ferrule.backends.gpu.driver import Code, Command, Rows
from ferrule.backends.gpu.target import GpuTarget
from ferrule.cache import digest
from ferrule.errors import FeedError, RunError, UnsupportedError
from ferrule.forking import no_fork
from ferrule.ir import Array, DType


@cache
def _row_copy(target: GpuTarget, unit: int) -> Code:
    builder = PtxBuilder(target)
    builder.group = 256
    to, start = (builder.pointer_argument(np.dtype(f"u{unit}")) for _ in range(2))
    to_pitch, start_pitch, width, count = (builder.size_argument() for _ in range(4))
    index = builder.group_id() * builder.group + builder.local_id()
    with builder.when(index < count):
        to[index // width * to_pitch + index % width] = start[index // width * start_pitch + index % width]
    return Code(builder.text(), builder.group)


class CudaDriver:
    def __init__(self, card: Card) -> None:
        self.card, self.name = card, f"CUDA {card.name}"
        self.target = ptx.target_for(
            card.capability,
            attribute(card.number, bindings.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
            attribute(card.number, bindings.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK),
        )
        self.context = context = Context(card)
        with context:
            self.pool, self.transfers, self.handing_over = Pool(context), Transfers(context), context.new_event()
        # Modules are never unloaded: programs share them.
        self.functions: dict[str, Function] = {}
        self.garbage: deque[tuple[str, int]] = deque()
        # The element types whose tensor-core kernels have given known results on this card.
        self.verified: set[DType] = set()

    def builder(self, target: GpuTarget) -> PtxBuilder:
        return PtxBuilder(target)

    def load(self, codes: Sequence[Code]) -> list[Function]:
        keys = [digest(code.text) for code in codes]
        for key, code in zip(keys, codes, strict=True):
            if key not in self.functions:
                self.functions[key] = Function(self._compile(ptx.assembly(code.text, self.target)), code.group)
        return [self.functions[key] for key in keys]

    def _compile(self, assembly: bytes) -> int:
        log = ctypes.create_string_buffer(4096)
        options = (ctypes.c_int * 2)(bindings.CU_JIT_ERROR_LOG_BUFFER, bindings.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
        settings = (ctypes.c_void_p * 2)(ctypes.addressof(log), len(log))
        with self.context as cuda:
            try:
                module = cuda.made("cuModuleLoadDataEx", assembly, len(options), options, settings)
            except RunError as error:
                said = log.value.decode(errors="replace").strip()
                raise UnsupportedError(f"a kernel cannot be compiled for {self.card.name}. {error}. {said}") from None
            return cuda.made("cuModuleGetFunction", module, KERNEL_NAME.encode())

    def allocate(self, size: int) -> Block:
        with self.context:
            return self.pool.allocate(size)

    def upload(self, array: Array) -> Block:
        with self.context:
            block = self.pool.allocate(array.nbytes)
            self.transfers.write(block.address, array)
        return block

    def read(self, memory: Block, array: Array) -> None:
        with self.context:
            self.transfers.read(memory.address, array)

    def copy(self, target: Rows, source: Rows, row_bytes: int, rows: int) -> None:
        if rows == 1:
            to, start = target.memory.address + target.offset, source.memory.address + source.offset
            with self.context as cuda:
                cuda.cuMemcpyDtoDAsync_v2(to, start, row_bytes, self.context.stream)
            return
        # The driver's own copy of rows is allowed to refuse any pitch that it did not choose.
        unit = math.gcd(8, row_bytes, target.offset, target.pitch, source.offset, source.pitch)
        with no_fork():
            (function,) = self.load([_row_copy(self.target, unit)])
        width, count = row_bytes // unit, rows * row_bytes // unit
        arguments = (0, target.offset), (1, source.offset), target.pitch // unit, source.pitch // unit, width, count
        self.prepare([Command(function, -(-count // function.group), arguments)])([target.memory, source.memory])

    def prepare(self, commands: Sequence[Command], like: Launches | None = None) -> Launches:
        with self.context as cuda:
            while self.garbage:  # An instance that is still running is freed when it ends.
                destroy, handle = self.garbage.popleft()
                getattr(cuda, destroy)(handle)
        return Launches(commands, like.graph if like else Graph(self.context, self.garbage))

    def finish(self) -> None:
        with self.context:
            self.pool.collect()
            self.transfers.wait()
            self.pool.collect()

    def adopt(self, name: str, value: Any) -> tuple[Block, tuple[int, ...], DType] | None:
        if (card := dlpack.card_of(value)) is None:
            return None
        if card != self.card.number:
            raise FeedError(f"input {name!r} is on cuda:{card}, and the program on cuda:{self.card.number}; move it")
        if not isinstance(value, CudaTensor):
            value = self.take(name, value)
        array = value._array
        if array.memory.address % ALIGNMENT:
            array = copy.copy(array)
        return array.memory, array.shape, array.dtype

    def take(self, name: str, value: Any) -> CudaTensor:
        """Another library's tensor on this card. Our stream waits until it is filled."""
        with self.context.current():  # PyTorch exports only from its current card.
            span, is_ordered = dlpack.take(name, value, self.context.stream)
        if not is_ordered:
            self._order(bindings.CU_STREAM_LEGACY, self.context.stream)
        return self.borrow(span)

    def borrow(self, span: dlpack.Span) -> CudaTensor:
        # An empty tensor's address may be null, and a guarded read looks at the start of an empty tensor.
        size = math.prod(span.shape) * span.dtype.itemsize
        block = self.pool.borrow(span.address, size, span.owner) if size else self.allocate(0)
        return self.export(block, span.shape, span.dtype)

    def export(self, memory: Block, shape: tuple[int, ...], dtype: DType) -> CudaTensor:
        return CudaTensor(self, GpuArray(self, memory, shape, dtype))

    def hand_over(self, stream: int) -> None:
        """Make another stream wait for all that is enqueued on ours."""
        self._order(self.context.stream, stream)

    def _order(self, first: int, then: int) -> None:
        with self.context as cuda:
            cuda.cuEventRecord(self.handing_over, first)
            cuda.cuStreamWaitEvent(then, self.handing_over, 0)


class CudaTensor:
    """A result in GPU memory, for `torch.from_dlpack` and its like, or to feed to another run."""

    def __init__(self, driver: CudaDriver, array: GpuArray) -> None:
        self._driver, self._array, self.shape, self.dtype = driver, array, array.shape, array.dtype

    def __repr__(self) -> str:
        return f"<{self.dtype.name}{list(self.shape)} on cuda:{self._driver.card.number}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor in GPU memory cannot be read without a copy")
        return np.asarray(self._array.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._driver.card.number

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if dl_device is not None and tuple(dl_device) == (dlpack.CPU, 0):
            if copy is False:
                raise BufferError(f"{self} cannot reach main memory without a copy; leave out copy=False")
            return dlpack.host_capsule(self._array.numpy())
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"{self} is not on the DLPack device {dl_device}; use numpy.asarray to copy it")
        block = (self._array.__copy__() if copy else self._array).memory
        if stream != -1:  # By which a consumer says that it needs no ordering.
            self._driver.hand_over(stream or bindings.CU_STREAM_LEGACY)
        block.is_lent = True
        return dlpack.Span(self._driver.card.number, block.address, self.shape, self.dtype, block).capsule()
