"""What the header, the library's tables and its code agree on. Structures are counted in 64-bit words."""

from __future__ import annotations

from enum import IntEnum

MAX_RANK = 16
MESSAGE_BYTES = 512
# With ONNX's numbers.
ELEMENT_TYPES = {
    **{"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7, "bool": 9},
    **{"float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16},
}


class Result(IntEnum):
    """`ferrule_status`."""

    OK, BAD_ARGUMENT, BAD_INPUT, BAD_WEIGHTS, BAD_PROCESSOR, NO_MEMORY, RUN_FAILED, UNSUPPORTED = range(8)


class Tensor(IntEnum):
    """`ferrule_tensor`."""

    NAME, DATA, TYPE, ELEMENT_SIZE, RANK, SHAPE = range(6)
    SIZE = SHAPE + MAX_RANK


class PortRow(IntEnum):
    """An array that goes in or out. It starts as a `Tensor` whose name is an offset in the library's texts."""

    REGISTER = Tensor.SIZE
    # Of an output: whether the prologue gives its sizes. If not, an event asks for it.
    IS_EARLY = REGISTER + 1
    # Of a state: the axis along which it grows, and where its first value lies among the weights. Either may be -1.
    AXIS = REGISTER + 2
    STORED = REGISTER + 3
    FIRST_SHAPE = REGISTER + 4
    SLOTS = FIRST_SHAPE + MAX_RANK
    SIZE = SLOTS + MAX_RANK


class Event(IntEnum):
    """An event is a kind and two operands."""

    FAIL = 0  # A result, and where its message starts: pairs of a text and a slot, up to the slot -1.
    MAKE_ROOM = 1  # The slot of the length that growing state must have room for.
    RESERVE = 2  # A block.
    ALLOCATE = 3  # An output.


class Buffer(IntEnum):
    ADDRESS, CAPACITY, SIZE = range(3)


class StateRecord(IntEnum):
    """It starts as a `Tensor`. `ROOM` is the number of entries that its buffer has along the axis that grows."""

    ROOM = Tensor.SIZE
    SIZE = ROOM + 1


class Model(IntEnum):
    """The start of a handle. `WEIGHTS` is the whole file, and `OWN_WEIGHTS` the same if it is the handle's to free."""

    WEIGHTS, OWN_WEIGHTS, PROCESS, IS_BOUND, ROOM = range(5)
    SIZE = 16
