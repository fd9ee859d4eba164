"""Before a card's tensor cores serve a model, they must get some small results right."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ferrule import ops
from ferrule.backends.gpu.device import Gpu
from ferrule.errors import UnsupportedError
from ferrule.ir import Array, DType, Graph, Output, Parameter, TensorType
from ferrule.ir.constraints import Constraints, Symbols
from ferrule.ir.types import FLOAT32
from ferrule.lower.control import Region
from ferrule.ops.composite import traced

# Each has more terms or keys than shared memory holds at once, and ends in the middle of a tile on every axis.
_TRIALS: dict[str, tuple[Callable[..., Output], list[tuple[int, ...]]]] = {
    "matrix product": (ops.matmul, [(37, 600), (600, 40)]),
    "convolution": (lambda x, w: ops.conv(x, w, before=1, after=1), [(1, 8, 5, 7), (9, 8, 3, 3)]),
    "attention": (lambda q, k, v: ops.attention(q, k, v, 0.5), [(2, 70, 24), (2, 150, 24), (2, 150, 40)]),
}


def verify(device: Gpu, dtype: DType) -> None:
    rng = np.random.default_rng(0)
    for name, (build, shapes) in _TRIALS.items():
        arrays = [rng.integers(-1, 2, shape).astype(FLOAT32) for shape in shapes]
        wanted = _reference(build, arrays)
        arrays = [array.astype(dtype) for array in arrays]
        device.rewrite(graph := _graph(build, arrays))
        plan = device.lower(Region(graph, 1, Constraints(Symbols())))
        (result,) = device.load(device.emit(plan, lambda done, total: None))(arrays)
        # Sums of these small whole numbers are exact. Attention rounds its weights.
        error = np.abs(result.numpy().astype(FLOAT32) - wanted).max()
        if not error <= (0.01 if name == "attention" else 0):
            raise UnsupportedError(
                f"on {device.driver.name}, a known {dtype.name} {name} came out wrong by {error:.3g}, so its tensor "
                "cores cannot be used; report this with the driver's version, and use float32 in full precision"
            )


def _reference(build: Callable[..., Output], arrays: list[Array]) -> Array:
    return traced(lambda *inputs: [build(*inputs)], arrays)(*arrays)[0]


def _graph(build: Callable[..., Output], arrays: list[Array]) -> Graph:
    inputs = [Parameter(str(number), TensorType(array.dtype, array.shape))() for number, array in enumerate(arrays)]
    return Graph(inputs, {"result": build(*inputs)})
