"""A stand-in for NVIDIA's driver, behind real C function pointers, which runs the PTX that it is given.

Nothing on a stream happens until something waits for it, so a missing wait gives a wrong answer and not a lucky one.
Its device addresses are not the processor's. A misuse is recorded in `faults`, and the call fails.
"""

import ctypes
import itertools
import subprocess
import threading
import traceback
from collections import Counter, deque
from ctypes import c_int64, c_void_p
from types import SimpleNamespace

import numpy as np
from support.cuda.decoding import SOURCE, Kernel

from ferrule.backends.gpu.cuda.bindings import SIGNATURES

HOST_OFFSET = 1 << 56
CONTEXT = 7
STATUSES = {2: b"CUDA_ERROR_OUT_OF_MEMORY", 100: b"CUDA_ERROR_NO_DEVICE", 218: b"CUDA_ERROR_INVALID_PTX"}
NEED_NO_CONTEXT = ("cuGetErrorName", "cuDriverGetVersion", "cuInit", "cuDevice", "cuCtxPushCurrent")
# While another thread captures a graph, these fail unless the caller's capture mode is relaxed.
UNSAFE_IN_CAPTURE = ("cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuStreamSynchronize", "cuEventQuery", "cuModuleLoad")


class Launch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("code", "constants", "allocations")),
        *((name, c_int64) for name in ("allocation_count", "host_offset", "registers", "shared_bytes", "local_bytes")),
        *((name, c_int64) for name in ("blocks", "threads", "failed_at", "bank_conflicts")),
        ("fault", ctypes.c_char_p),
    )


def build_machine(compiler, folder):
    flags = ["-O2", "-ffp-contract=off", "-shared", "-fPIC"]
    subprocess.run([compiler, *flags, SOURCE, "-o", folder / "machine.so", "-lm"], check=True)
    return ctypes.PyDLL(str(folder / "machine.so"))  # It is not reentrant, so it keeps the interpreter's lock.


class StandIn:
    def __init__(self, machine, capability=(8, 0), memory=1 << 30, version=12040):
        self.machine, self.capability, self.memory, self.version = machine, capability, memory, version
        self.calls, self.faults, self.bank_conflicts, self.kernels = Counter(), [], 0, []
        # A status for each function that is to fail; and a change to make to all PTX.
        self.failing, self.edit = {}, lambda ptx: ptx
        self.handles, self.numbers, self.thread = {}, itertools.count(1 << 40), threading.local()
        self.allocations, self.pinned, self.ranges = {}, [], None
        self.streams, self.disabled, self.is_capturing = {1: deque()}, set(), False
        self.library = SimpleNamespace(**{name: self.exported(name) for name in SIGNATURES})

    def exported(self, name):
        def call(*arguments):
            self.calls[name] += 1
            try:
                assert name.startswith(NEED_NO_CONTEXT) or self.contexts()[-1:] == [CONTEXT], "no current context"
                if self.is_capturing:
                    assert name != "cuCtxSynchronize", "this spoils a capture in any mode"
                    assert not name.startswith(UNSAFE_IN_CAPTURE) or self.capture_mode() == 2, "a capture is spoilt"
                return self.failing.get(name) or getattr(self, name.removesuffix("_v2"))(*arguments) or 0
            except BaseException:
                self.faults.append(f"{name}: {traceback.format_exc()}")
                return 999

        return ctypes.CFUNCTYPE(ctypes.c_int, *SIGNATURES[name])(call)

    def contexts(self):
        return vars(self.thread).setdefault("contexts", [])

    def capture_mode(self):
        return getattr(self.thread, "mode", 0)

    def give(self, result, value):
        result[0] = number = next(self.numbers)
        self.handles[number] = value

    # Devices and contexts

    def cuGetErrorName(self, status, name):
        name[0] = STATUSES.get(status)
        return int(status not in STATUSES)

    def cuDriverGetVersion(self, version):
        version[0] = self.version

    def cuInit(self, flags):
        assert flags == 0

    def cuDeviceGetCount(self, count):
        assert self.calls["cuInit"]
        count[0] = 1

    def cuDeviceGet(self, device, number):
        assert number == 0
        device[0] = 0

    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Stand-in\0", min(length, 9))

    def cuDeviceGetAttribute(self, value, which, device):
        value[0] = {1: 1024, 8: 49152, 16: 4, 75: self.capability[0], 76: self.capability[1]}[which]

    def cuDeviceTotalMem(self, size, device):
        size[0] = self.memory

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXT

    def cuCtxPushCurrent(self, context):
        self.contexts().append(context)

    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts().pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.thread.mode = self.capture_mode(), mode[0]

    # Streams and events

    def new_stream(self):
        self.streams[number := next(self.numbers)] = deque()
        return number

    def cuStreamCreate(self, stream, flags):
        stream[0] = self.new_stream()

    def cuStreamSynchronize(self, stream, until=()):
        while self.streams[stream] and not until:
            self.streams[stream].popleft()()

    def cuCtxSynchronize(self):
        for stream in self.streams:
            self.cuStreamSynchronize(stream)

    def mark(self, stream):
        """A stream, and a list that is filled once it has come this far."""
        self.streams[stream].append(lambda: reached.append(True))
        return stream, (reached := [])

    def order(self, stream, mark):
        self.streams[stream].append(lambda: self.cuStreamSynchronize(*mark))

    def cuEventCreate(self, event, flags):
        self.give(event, None)

    def cuEventRecord(self, event, stream):
        assert event in self.handles
        self.handles[event] = self.mark(stream)

    def cuEventQuery(self, event):
        return 0 if self.handles[event][1] else 600

    def cuStreamWaitEvent(self, stream, event, flags):
        self.order(stream, self.handles[event])

    # Memory

    def allocate(self, size):
        room = np.full(size + 256, 0xFF, np.uint8)
        start = -room.ctypes.data % 256
        self.allocations[address := room.ctypes.data + start + HOST_OFFSET] = room[start : start + size]
        self.ranges = None
        return address

    def at(self, address, size):
        for start, content in self.allocations.items():
            if start <= address and address + size <= start + len(content):
                return content[address - start :][:size]
        raise AssertionError("a copy leaves every allocation")

    def on_host(self, address, size):
        (content,) = [each for each in self.pinned if 0 <= address - each.ctypes.data <= len(each) - size]
        return content[address - content.ctypes.data :][:size]

    def cuMemAlloc(self, address, size):
        assert size > 0
        if size + sum(map(len, self.allocations.values())) > self.memory:
            return 2
        address[0] = self.allocate(size)

    def cuMemFree(self, address):
        self.cuCtxSynchronize()
        del self.allocations[address]
        self.ranges = None

    def cuMemHostAlloc(self, address, size, flags):
        self.pinned.append(np.empty(size, np.uint8))
        address[0] = self.pinned[-1].ctypes.data

    def cuMemcpyHtoDAsync(self, to, start, size, stream):
        self.streams[stream].append(lambda: np.copyto(self.at(to, size), self.on_host(start, size)))

    def cuMemcpyDtoHAsync(self, to, start, size, stream):
        self.streams[stream].append(lambda: np.copyto(self.on_host(to, size), self.at(start, size)))

    def cuMemcpyDtoDAsync(self, to, start, size, stream):
        self.streams[stream].append(lambda: np.copyto(self.at(to, size), self.at(start, size)))

    # Kernels

    def cuModuleLoadDataEx(self, module, image, count, options, values):
        self.kernels.append(ptx := self.edit(ctypes.string_at(image).decode()))
        kernel = Kernel(ptx)
        if kernel.capability > 10 * self.capability[0] + self.capability[1] or kernel.bytes["shared"] > 49152:
            settings = {options[n]: values[n] for n in range(count)}
            ctypes.memmove(settings[5], b"does not fit\0", min(settings[6], 13))
            return 218
        self.give(module, kernel)

    def cuModuleGetFunction(self, function, module, name):
        assert name.decode() == self.handles[module].name
        self.give(function, self.handles[module])

    def captured(self, function, grid, block, shared_bytes, parameters):
        """A launch, with the values that its parameters have now."""
        kernel = self.handles[function]
        assert 0 < grid[0] < 2**31 and 0 < block[0] <= min(kernel.max_threads, 1024)
        assert (*grid[1:], *block[1:], shared_bytes) == (1, 1, 1, 1, 0)
        places = (c_void_p * len(kernel.parameters)).from_address(parameters)
        return kernel, grid[0], block[0], [ctypes.c_uint64.from_address(place).value for place in places]

    def execute(self, kernel, blocks, threads, arguments):
        if self.ranges is None:
            self.ranges = np.array(sorted((a, a + len(content)) for a, content in self.allocations.items()), np.uint64)
        constants = np.array(arguments + kernel.constants[len(arguments) :], np.uint64)
        arrays = [array.ctypes.data for array in (kernel.code, constants, self.ranges)]
        sizes = [kernel.registers, kernel.bytes["shared"], kernel.bytes["local"], blocks, threads]
        self.machine.run(ctypes.byref(launch := Launch(*arrays, len(self.ranges), HOST_OFFSET, *sizes)))
        self.bank_conflicts += launch.bank_conflicts
        assert not launch.fault, f"{launch.fault.decode()}, at `{kernel.lines[launch.failed_at]}`"

    def cuLaunchKernel(self, function, *rest):
        *shape, shared_bytes, stream, parameters, extra = rest
        launch = self.captured(function, shape[:3], shape[3:], shared_bytes, parameters)
        assert extra is None
        self.streams[stream].append(lambda: self.execute(*launch))

    # Graphs. Only a chain is accepted, since any other would let launches overlap.

    def of_node(self, pointer):
        node = pointer[0]
        assert not (node.extra or node.kern)
        grid, block = ([getattr(node, f"{kind}Dim{axis}") for axis in "XYZ"] for kind in ("grid", "block"))
        return self.captured(node.func, grid, block, node.sharedMemBytes, node.kernelParams)

    def cuGraphCreate(self, graph, flags):
        self.give(graph, {})

    def cuGraphAddKernelNode(self, node, graph, before, count, pointer):
        assert [before[n] for n in range(count)] == list(self.handles[graph])[-1:]
        self.give(node, graph)
        self.handles[graph][node[0]] = self.of_node(pointer)

    def cuGraphInstantiateWithFlags(self, instance, graph, flags):
        self.give(instance, dict(self.handles[graph]))

    def cuGraphExecKernelNodeSetParams(self, instance, node, pointer):
        assert node in self.handles[instance] and self.handles[node] in self.handles, "its graph is gone"
        self.handles[instance][node] = self.of_node(pointer)

    def cuGraphNodeSetEnabled(self, instance, node, is_enabled):
        assert node in self.handles[instance] and self.handles[node] in self.handles, "its graph is gone"
        (self.disabled.discard if is_enabled else self.disabled.add)((instance, node))

    def cuGraphLaunch(self, instance, stream):
        launches = [each for node, each in self.handles[instance].items() if (instance, node) not in self.disabled]
        self.streams[stream].append(lambda: [self.execute(*launch) for launch in launches])

    def cuGraphDestroy(self, graph):
        del self.handles[graph]

    cuGraphExecDestroy = cuGraphDestroy
