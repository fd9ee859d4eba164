"""State, as `compiler.state` keeps it. All that grows has the same room along its axis, and a run appends to it."""

from __future__ import annotations

from ferrule.c_library.layout import MAX_RANK, Buffer, Model, PortRow, Result, StateRecord, Tensor
from ferrule.c_library.native.handle import Context, Handle, attempt, fail, refuse_null
from ferrule.c_library.native.memory import swap
from ferrule.c_library.native.tensors import bytes_from, copy_tensor
from ferrule.codegen.runner import saturating_product
from ferrule.compiler.state import LEAST_CAPACITY
from ferrule.llvm.builder import Pointer, Value
from ferrule.llvm.module import Function


class _Rows:
    """A tensor as `count` rows of `length` entries. A state that does not grow is one row of one entry."""

    def __init__(self, f: Function, tensor: Pointer, axis: Value) -> None:
        self.f, self.grows = f, axis >= 0
        self.count, self.entry_bytes = f.own("product", tensor, 0, axis, 1), bytes_from(f, tensor, axis + 1)
        self.length = f.select(self.grows, (tensor + Tensor.SHAPE)[axis], 1)

    def pitch(self, room: Value) -> Value:
        return saturating_product(self.f, room, self.entry_bytes)

    def size(self, room: Value) -> Value:
        return saturating_product(self.f, self.count, self.pitch(room))

    def copy(self, target: Value, target_room: Value, source: Value, source_room: Value) -> None:
        pitches = self.pitch(target_room), self.pitch(source_room)
        self.f.own("copy_rows", target, pitches[0], source, pitches[1], self.count, self.pitch(self.length))


def _room_for(f: Function, handle: Handle, length: Value) -> Value:
    room = handle.words[Model.ROOM]
    return f.select(length < room, room, f.greatest(saturating_product(f, length, f.constant(2)), LEAST_CAPACITY))


def emit_state(context: Context) -> None:
    _emit_make_room(context)
    _emit_keep_state(context)
    _emit_assign(context)
    _emit_interface(context)


def _emit_make_room(context: Context) -> None:
    """`make_room(handle, length, error)`. If it fails halfway, the next call makes the rooms equal again."""
    with context.module.function("make_room", 3) as f:
        handle, (length, error) = Handle(context, f), f.arguments[1:]
        room = _room_for(f, handle, length)
        with context.each(f, "states") as (number, row):
            state, held = handle.state(number), handle.held(number)
            with f.when((row[PortRow.AXIS] >= 0) & state[StateRecord.ROOM].differs(room)):
                rows = _Rows(f, state, row[PortRow.AXIS])
                attempt(f, "allocate", size := rows.size(room), new := f.local(1), error)
                rows.copy(new[0], room, held[Buffer.ADDRESS], state[StateRecord.ROOM])
                f.libc("free", held[Buffer.ADDRESS])
                held[Buffer.ADDRESS], held[Buffer.CAPACITY], state[StateRecord.ROOM] = new[0], size, room
        handle.words[Model.ROOM] = room


def _emit_keep_state(context: Context) -> None:
    """`keep_state(handle, error)`, after a run. All that can fail comes before the first change."""
    with context.module.function("keep_state", 2) as f:
        handle, error, longest = Handle(context, f), f.arguments[1], f.variable(0)
        with context.each(f, "states") as (number, row):
            new, axis = handle.result(number + context.outputs), row[PortRow.AXIS]
            with f.when(axis < 0):
                attempt(f, "reserve", handle.held(number), bytes_from(f, new), 1, error)
            with f.when(axis >= 0):
                end = (handle.state(number) + Tensor.SHAPE)[axis] + (new + Tensor.SHAPE)[axis]
                longest.value = f.greatest(longest.value, end)
        attempt(f, "make_room", handle.words, longest.value, error)
        with context.each(f, "states") as (number, row):
            state, new, axis = handle.state(number), handle.result(number + context.outputs), row[PortRow.AXIS]
            with f.when(axis < 0):
                swap(handle.held(number), handle.written(number + context.outputs))
                f.libc("memcpy", state + Tensor.SHAPE, new + Tensor.SHAPE, 8 * MAX_RANK)
            with f.when(axis >= 0):
                rows, length = _Rows(f, new, axis), (state + Tensor.SHAPE)[axis]
                end = handle.held(number)[Buffer.ADDRESS] + rows.pitch(length)
                rows.copy(end, state[StateRecord.ROOM], new[Tensor.DATA], rows.length)
                (state + Tensor.SHAPE)[axis] = length + rows.length


def _emit_assign(context: Context) -> None:
    """`assign(handle, number, shape, data, error)`."""
    with context.module.function("assign", 5) as f:
        handle, (number, shape, data, error) = Handle(context, f), f.arguments[1:]
        row, state, held = context.row(f, "states", number), handle.state(number), handle.held(number)
        f.own("describe", row, new := f.local(Tensor.SIZE))
        f.libc("memcpy", new + Tensor.SHAPE, shape, row[Tensor.RANK] * 8)
        rows = _Rows(f, new, row[PortRow.AXIS])
        room = f.select(rows.grows, _room_for(f, handle, rows.length), 1)
        attempt(f, "reserve", held, rows.size(room), 1, error)
        rows.copy(held[Buffer.ADDRESS], room, data, rows.length)
        copy_tensor(f, state, new)
        state[StateRecord.ROOM] = room
        with f.when(rows.grows):
            handle.words[Model.ROOM] = room

    with context.module.function("reset", 2) as f:
        handle, error = Handle(context, f), f.arguments[1]
        with context.each(f, "states") as (number, row):
            data = f.select(row[PortRow.STORED] < 0, 0, handle.words[Model.WEIGHTS] + row[PortRow.STORED])
            attempt(f, "assign", handle.words, number, row + PortRow.FIRST_SHAPE, data, error)


def _emit_interface(context: Context) -> None:
    def checked(f: Function) -> tuple[Handle, Value, Pointer, Value]:
        model, index, tensor, error = f.arguments
        refuse_null(f, error, model=model, tensor=tensor)
        count, form = context.count("states"), "there is no state %llu, since the model has %lld"
        fail(f, ~index.within(count), error, Result.BAD_ARGUMENT, form, index, count)
        return Handle(context, f), index, f.words(tensor), error

    with context.exported("reset", 2) as f:
        refuse_null(f, f.arguments[1], model=f.arguments[0])
        attempt(f, "reset", *f.arguments)

    with context.exported("set_state", 4) as f:
        handle, index, tensor, error = checked(f)
        attempt(f, "check", context.row(f, "states", index), tensor, error)
        attempt(f, "assign", handle.words, index, tensor + Tensor.SHAPE, tensor[Tensor.DATA], error)

    with context.exported("get_state", 4) as f:
        handle, index, tensor, error = checked(f)
        state, data = handle.state(index), f.variable(handle.held(index)[Buffer.ADDRESS])
        rows, shown = _Rows(f, state, context.row(f, "states", index)[PortRow.AXIS]), handle.shown(index)
        with f.when(rows.grows):
            attempt(f, "reserve", shown, rows.size(rows.length), 0, error)
            rows.copy(shown[Buffer.ADDRESS], rows.length, data.value, state[StateRecord.ROOM])
            data.value = shown[Buffer.ADDRESS]
        copy_tensor(f, tensor, state)
        tensor[Tensor.DATA] = data.value
