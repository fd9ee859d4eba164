"""Building, memory and launching through pyopencl."""

from __future__ import annotations

import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np

from ferrule import cache as shelves
from ferrule.backends.gpu.device import Gpu
from ferrule.backends.gpu.driver import Code, Command, GroupTooLarge, Memory, Rows
from ferrule.backends.gpu.opencl.discovery import all_devices, pyopencl, require_same_process, target_of
from ferrule.backends.gpu.opencl.printer import OpenClBuilder, program_text
from ferrule.backends.gpu.target import GpuTarget
from ferrule.errors import FeedError, LimitError, RunError, UnsupportedError
from ferrule.ir import Array, DType

# A buffer cannot be empty, and a guarded read looks at the start of an empty tensor.
LEAST_BYTES = 8


def open_opencl(device: Any, half: bool) -> Gpu:
    """`device` is "opencl", "opencl:N" or a user's queue."""
    cl = pyopencl()
    if isinstance(device, str):
        devices, number = all_devices(), int(device.partition(":")[2] or 0)
        if number >= len(devices):
            raise UnsupportedError(f"there is no device {device!r}, only {len(devices)}; `ferrule devices` lists them")
        with _reporting(f"opening {device}"):
            device = cl.CommandQueue(_context(devices[number]))
    elif device.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise UnsupportedError("the queue runs its commands out of order; give one without that property")
    return Gpu(OpenClDriver(device), half)


@cache
def _context(device: Any) -> Any:
    return pyopencl().Context([device])


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    cl = pyopencl()
    require_same_process()
    try:
        yield
    except cl.MemoryError as error:
        raise LimitError(f"the OpenCL device ran out of memory while {action} ({error}); try a smaller batch") from None
    except cl.Error as error:
        raise RunError(f"the OpenCL driver failed while {action}: {error}") from None


@lru_cache(maxsize=256)
def _program(context: Any, device: Any, source: str) -> Any:
    cl, options = pyopencl(), ["-cl-std=CL1.2", "-w"]
    if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    key = shelves.digest(_driver_name(device), device.platform.version, *options, source)
    # Compilers chat about unused values, and pyopencl would keep a second cache.
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        if binary := shelves.read(shelves.OBJECTS, key):
            with suppress(cl.Error):
                return cl.Program(context, [device], [binary]).build(options, [device])
        program = cl.Program(context, source).build(options, [device], cache_dir=False)
    # PoCL keeps binaries itself. Asked for one, it compiles each kernel a second time, in a form that it never runs.
    keeps_its_own = device.platform.name == "Portable Computing Language" and os.environ.get("POCL_KERNEL_CACHE") != "0"
    if not keeps_its_own and (binary := program.binaries[program.devices.index(device)]):
        shelves.write(shelves.OBJECTS, key, bytes(binary))
    return program


def _driver_name(device: Any) -> str:
    return f"{device.name.strip()}, {device.max_compute_units} units, {device.platform.name} {device.driver_version}"


class OpenClDriver:
    def __init__(self, queue: Any) -> None:
        self.cl, self.queue, self.context, self.device = pyopencl(), queue, queue.context, queue.device
        self.name, self.target = _driver_name(self.device), target_of(self.device)
        self.largest = self.device.max_mem_alloc_size
        # A kernel holds its arguments, so only one thread at a time may set them and launch it.
        self.lock = threading.Lock()
        self.functions: dict[Code, tuple[Any, int]] = {}

    def builder(self, target: GpuTarget) -> OpenClBuilder:
        return OpenClBuilder(target)

    def load(self, codes: Sequence[Code]) -> list[Any]:
        """All in one program, since each build parses the language's large header anew."""
        named = {f"k{shelves.digest(code.text)[:16]}": code for code in codes}
        for code in codes:
            if (size := 8 * (code.text.partition("\n")[0].count(",") - 1)) > self.device.max_parameter_size:
                raise LimitError(f"a fused kernel has {size} bytes of arguments, more than {self.name} takes")
        if not self.functions.keys() >= set(codes):
            with _reporting("building kernels"):
                source = program_text({name: code.text for name, code in named.items()})
                program = _program(self.context, self.device, source)
                for name, code in named.items():
                    kernel = self.cl.Kernel(program, name)
                    limit = kernel.get_work_group_info(self.cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device)
                    if limit < code.group:
                        raise GroupTooLarge(limit)
                    self.functions[code] = kernel, code.group
        return [self.functions[code] for code in codes]

    def _buffer(self, size: int, content: Array | None = None) -> Memory:
        if size > self.largest:
            raise LimitError(f"{size} bytes are needed at once, and {self.name} allows {self.largest}; use less data")
        flags = self.cl.mem_flags.READ_WRITE | (0 if content is None else self.cl.mem_flags.COPY_HOST_PTR)
        with _reporting(f"allocating {size} bytes"):
            return self.cl.Buffer(self.context, flags, size, content)

    def allocate(self, size: int) -> Memory:
        return self._buffer(size or LEAST_BYTES)

    def upload(self, array: Array) -> Memory:
        return self._buffer(array.nbytes, _bytes_of(array)) if array.size else self.allocate(0)

    def read(self, memory: Memory, array: Array) -> None:
        with _reporting("running"):
            self.cl.enqueue_copy(self.queue, _bytes_of(array), memory, is_blocking=True)

    def copy(self, target: Rows, source: Rows, row_bytes: int, rows: int) -> None:
        if rows == 1:
            where: dict[str, Any] = {"byte_count": row_bytes, "src_offset": source.offset, "dst_offset": target.offset}
        else:
            where = {"region": (row_bytes, rows), "src_origin": (source.offset, 0), "dst_origin": (target.offset, 0)}
            where |= {"src_pitches": (source.pitch,), "dst_pitches": (target.pitch,)}
        with _reporting("copying"):
            self.cl.enqueue_copy(self.queue, target.memory, source.memory, **where)

    def prepare(self, commands: Sequence[Command], like: Any = None) -> Callable[[Sequence[Memory]], None]:
        launches = []
        for command in (each for each in commands if each.groups):
            kernel, group = command.function
            # Each with its position among the kernel's arguments.
            buffers: list[tuple[int, int]] = []
            numbers: list[tuple[int, bytes]] = []
            for argument in command.arguments:
                if isinstance(argument, tuple):
                    buffers.append((len(buffers) + len(numbers), argument[0]))
                number = argument[1] if isinstance(argument, tuple) else argument
                numbers.append((len(buffers) + len(numbers), number.to_bytes(8, "little", signed=True)))
            launches.append((kernel, buffers, numbers, (command.groups * group,), (group,)))

        def enqueue(bases: Sequence[Memory]) -> None:
            launch, queue = self.cl.enqueue_nd_range_kernel, self.queue
            with self.lock, _reporting("launching kernels"):
                for kernel, buffers, numbers, items, group in launches:
                    for position, base in buffers:
                        kernel.set_arg(position, bases[base])
                    for position, number in numbers:
                        kernel.set_arg(position, number)
                    launch(queue, kernel, items, group)
                queue.flush()

        return enqueue

    def finish(self) -> None:
        with _reporting("running"):
            self.queue.finish()

    def adopt(self, name: str, value: Any) -> tuple[Memory, tuple[int, ...], DType] | None:
        if not isinstance(value, _array_type()):
            return None
        if not value.size:
            return self.allocate(0), value.shape, value.dtype
        if value.context != self.context or not isinstance(value.base_data, self.cl.MemoryObjectHolder):
            raise FeedError(
                f"input {name!r} is not a buffer of this program's context; compile with its queue as device"
            )
        if not value.flags.c_contiguous:
            raise FeedError(f"input {name!r} is not row-major; give a contiguous array")
        with _reporting(f"taking input {name!r}"):
            if value.queue is not None and value.queue != self.queue:
                value.queue.flush()
            if value.events:
                self.cl.enqueue_barrier(self.queue, wait_for=value.events)
        memory = value.base_data
        if value.offset:
            memory = self.allocate(value.nbytes)
            self.copy(Rows(memory, 0, 0), Rows(value.base_data, value.offset, 0), value.nbytes, 1)
        return memory, value.shape, value.dtype

    def export(self, memory: Memory, shape: tuple[int, ...], dtype: DType) -> Any:
        with _reporting("running"):
            events = [self.cl.enqueue_marker(self.queue)]
            self.queue.flush()
        return _array_type()(self.queue, shape, dtype, data=memory if math.prod(shape) else None, events=events)


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _array_type() -> Any:
    from pyopencl.array import Array

    return Array
