"""Most tests run on stand-ins, and again on a real card if there is one. Stand-ins take samples of the long suites."""

import os
import warnings
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
from support.comparing import difference
from support.op_rows.building import build

import ferrule
from ferrule.backends.gpu.cuda import dlpack

EVERYTHING = os.environ.get("FERRULE_CUDA_ALL") == "1"
REAL = pytest.param("real", marks=pytest.mark.cuda)
TURING, AMPERE = pytest.param((7, 5), id="sm_75"), pytest.param((8, 0), id="sm_80")


def on(*cards):
    return lambda test: pytest.mark.usefixtures("card")(pytest.mark.parametrize("card", cards, indirect=True)(test))


def is_real(card):
    return not hasattr(card, "faults")


def sample(items, count, card):
    return items[:: 1 if EVERYTHING or is_real(card) else len(items) // count | 1]


def graphs_of(rows):
    """Some rows at a time: each with its result and operands, and their graph and its feeds."""
    for start in range(0, len(rows), 24):
        inputs, feeds = [], {}
        built = [(row, *build(row, str(n), inputs, feeds)) for n, row in enumerate(rows[start : start + 24])]
        yield built, ferrule.Graph(inputs, {str(n): value for n, (_, value, _) in enumerate(built)}), feeds


def row_faults(rows, device):
    faults = []
    for built, graph, feeds in graphs_of(rows):
        program = ferrule.compile(graph, device)
        for (row, value, arrays), found in zip(built, program.run(feeds).values(), strict=True):
            with warnings.catch_warnings(action="ignore"):
                wanted = np.asarray(row.oracle(*arrays)).astype(value.dtype)
            if fault := difference(found, wanted, row.judged):
                faults.append(f"{row.label}: {fault}")
        faults += program.host_ops
    return faults


def graph_of(function, *arrays):
    """A graph of one result, and its feeds."""
    feeds = {f"x{number}": array for number, array in enumerate(arrays)}
    inputs = [ferrule.parameter(name, array.dtype, array.shape) for name, array in feeds.items()]
    return ferrule.Graph(inputs, {"y": function(*inputs)}), feeds


def relative_error(found, wanted):
    assert found.shape == wanted.shape
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    return np.abs(found - wanted).max() / np.abs(wanted).max()


class Foreign:
    """Another library's tensor on a stand-in, which that library's own stream has yet to fill. NumPy describes it."""

    def __init__(self, stand_in, array, offset=0, card=0):
        self.stand_in, self.array, self.offset, self.card = stand_in, array, offset, card
        self.start, self.stream = stand_in.allocate(array.nbytes + offset), stand_in.new_stream()
        content = stand_in.at(self.start + offset, array.nbytes)
        stand_in.streams[self.stream].append(lambda: np.copyto(content, np.frombuffer(array.tobytes(), np.uint8)))

    def __dlpack_device__(self):
        return 2, self.card

    def __dlpack__(self, *, stream):
        self.stand_in.order(stream, self.stand_in.mark(self.stream))
        holder = SimpleNamespace(__array_interface__=self.array.__array_interface__, owner=self)
        tensor = dlpack.tensor_in(capsule := np.asarray(holder).__dlpack__())
        tensor.data, tensor.byte_offset, tensor.device_type = self.start, self.offset, 2
        return capsule


def read_through_dlpack(stand_in, value, stream=None, **options):
    """As another library would, waiting only for its own stream."""
    tensor = dlpack.tensor_in(capsule := value.__dlpack__(stream=stream, **options))
    assert (tensor.device_type, tensor.device_id) == value.__dlpack_device__() == (2, 0)
    stand_in.cuStreamSynchronize(stream or 1)
    tensor.data, tensor.device_type = stand_in.at(tensor.data, 1).ctypes.data, 1
    return array_in(capsule).copy()


def array_in(capsule):
    return np.from_dlpack(type("Producer", (), {"__dlpack__": lambda *_, **__: capsule})())


def from_wheel(package, ending):
    """A file of one of NVIDIA's packages."""
    try:
        return next(file for file in metadata.files(package) if file.match(ending)).locate()
    except metadata.PackageNotFoundError:
        pytest.skip(f"{package} is not installed")
