"""The cards that the driver sees, and a process's connection to one."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ferrule.backends.gpu.cuda import bindings
from ferrule.backends.gpu.cuda.bindings import api


@dataclass(frozen=True)
class Card:
    number: int
    name: str
    capability: tuple[int, int]
    memory: int
    processors: int


def attribute(number: int, which: int) -> int:
    return api().made("cuDeviceGetAttribute", which, api().made("cuDeviceGet", number))


def list_cards() -> list[Card]:
    """Raises `UnsupportedError` if there is no driver, or if it sees no card."""
    cuda, cards = api(), []
    for number in range(cuda.made("cuDeviceGetCount")):
        device, name = cuda.made("cuDeviceGet", number), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major = attribute(number, bindings.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = attribute(number, bindings.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        processors = attribute(number, bindings.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        memory = cuda.made("cuDeviceTotalMem_v2", device)
        cards.append(Card(number, name.value.decode(errors="replace"), (major, minor), memory, processors))
    return cards


class Context:
    """The card's primary context, which PyTorch shares, and our one stream in it.

    Driver calls are made inside `with context:`, one thread at a time. That leaves the thread's own context as it was.
    It also relaxes the thread's capture mode. Else allocating or waiting would fail while another thread captures a
    graph, and would spoil that graph.
    """

    def __init__(self, card: Card) -> None:
        self.card, self.cuda, self._lock = card, api(), threading.RLock()
        self._handle = self.cuda.made("cuDevicePrimaryCtxRetain", self.cuda.made("cuDeviceGet", card.number))
        # How deep the lock's holder has entered, and the capture mode that it had before.
        self._depth, self._mode = 0, ctypes.c_int()
        with self:
            self.stream: int = self.cuda.made("cuStreamCreate", bindings.CU_STREAM_NON_BLOCKING)

    def __enter__(self) -> bindings.Api:
        self.cuda.require_same_process()
        self._lock.acquire()
        try:
            if not self._depth:
                self.cuda.cuCtxPushCurrent_v2(self._handle)
                self._mode.value = bindings.CU_STREAM_CAPTURE_MODE_RELAXED
                try:
                    self.cuda.cuThreadExchangeStreamCaptureMode(self._mode)
                except BaseException:
                    self.cuda.made("cuCtxPopCurrent_v2")
                    raise
        except BaseException:
            self._lock.release()
            raise
        self._depth += 1
        return self.cuda

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        try:
            if not self._depth:
                try:
                    self.cuda.cuThreadExchangeStreamCaptureMode(self._mode)
                finally:
                    self.cuda.made("cuCtxPopCurrent_v2")
        finally:
            self._lock.release()

    @contextmanager
    def current(self) -> Iterator[None]:
        """For calls into another library, which then takes this card for its current one. It may wait, so no lock."""
        self.cuda.require_same_process()
        self.cuda.cuCtxPushCurrent_v2(self._handle)
        try:
            yield
        finally:
            self.cuda.made("cuCtxPopCurrent_v2")

    def new_event(self) -> int:
        return self.cuda.made("cuEventCreate", bindings.CU_EVENT_DISABLE_TIMING)
