"""Tensors on a CUDA card, for `OrtValue` and `IOBinding`. Work on them is finished before a call returns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ferrule.backends.gpu.cuda import dlpack
from ferrule.backends.gpu.cuda.device import open_driver
from ferrule.backends.gpu.cuda.driver import CudaDriver, CudaTensor
from ferrule.backends.gpu.driver import Rows
from ferrule.errors import FerruleError, RunError
from ferrule.ir import DType
from ferrule.ir.types import NATIVE_TYPES
from ferrule.ort.translation import translated


@contextmanager
def _card(number: int) -> Iterator[CudaDriver]:
    try:
        yield (driver := open_driver(f"cuda:{number}"))
        driver.finish()
    except FerruleError as error:
        raise translated(error) from None


def placed(value: Any, number: int) -> CudaTensor:
    """A tensor on this card: itself if it is there already, and else a copy."""
    if isinstance(value, CudaTensor) and dlpack.card_of(value) == number:
        return value
    with _card(number) as driver:
        if (array := np.asarray(value, order="C")).dtype not in NATIVE_TYPES:
            raise RunError(f"a tensor of {array.dtype} cannot live on a GPU; use 'cpu'")
        return driver.export(driver.upload(array), array.shape, array.dtype)


def shared(value: Any) -> CudaTensor:
    """Another library's tensor."""
    with _card(value.__dlpack_device__()[1]) as driver:
        return driver.take("from_dlpack", value)


def at(address: int, shape: Sequence[int], dtype: DType, number: int) -> CudaTensor:
    """The caller's memory, which the caller keeps alive."""
    with _card(number) as driver:
        return driver.borrow(dlpack.Span(number, address, tuple(map(int, shape)), dtype, None))


def address_of(tensor: CudaTensor) -> int:
    tensor._array.memory.is_lent = True
    return tensor._array.memory.address


def overwrite(tensor: CudaTensor, value: Any) -> None:
    """With as many elements of its type."""
    source, target = placed(value, number := tensor._driver.card.number)._array, tensor._array
    with _card(number) as driver:
        if size := int(np.prod(tensor.shape)) * tensor.dtype.itemsize:
            driver.copy(Rows(target.memory, 0, size), Rows(source.memory, 0, size), size, 1)


def wait_for_others(tensors: Sequence[Any]) -> None:
    """An address says nothing of the stream that fills it, so this waits for every stream on the card.

    That spoils any capture of a graph, so it is left out for memory whose address nobody else has.
    """
    exposed = [each for each in tensors if not isinstance(each, CudaTensor) or each._array.memory.is_lent]
    for number in {each.__dlpack_device__()[1] for each in exposed}:
        with _card(number) as driver, driver.context as cuda:
            cuda.cuCtxSynchronize()
