"""A run, as in `runtime.executable`: bind the inputs, run the prologue if their sizes are new, and handle events."""

from __future__ import annotations

from ferrule.c_library.layout import MESSAGE_BYTES, Buffer, Event, Model, PortRow, Result, StateRecord, Tensor
from ferrule.c_library.native.handle import Context, Handle, attempt, fail, refuse_null, text_at
from ferrule.c_library.native.memory import swap
from ferrule.c_library.native.tensors import bytes_from, copy_tensor
from ferrule.llvm.builder import Pointer, Value
from ferrule.llvm.module import Function
from ferrule.runtime.abi import FAILED_ASSERTION, FAILED_ON_VALUE, Frame, Status
from ferrule.runtime.executable import NO_BUDGET

# The result of an attempt that had to move the state first.
_AGAIN = -1


def emit_running(context: Context) -> None:
    _emit_bind(context)
    _emit_place_result(context)
    _emit_resume(context)
    _emit_attempt(context)
    _emit_run(context)


def _emit_bind(context: Context) -> None:
    """`bind(handle, row, shape, data)`."""
    with context.module.function("bind", 4) as f:
        handle, row, shape = Handle(context, f), f.words(f.arguments[1]), f.words(f.arguments[2])
        handle.part("addresses")[row[PortRow.REGISTER]] = f.arguments[3]
        with f.loop(0, row[Tensor.RANK]) as axis:
            slot = handle.frame + (row + PortRow.SLOTS)[axis]
            with f.when(slot[0].differs(shape[axis])):
                slot[0], handle.words[Model.IS_BOUND] = shape[axis], 0


def _emit_place_result(context: Context) -> None:
    """`place_result(handle, number, error)`, once its sizes are known."""
    with context.module.function("place_result", 3) as f:
        handle, (number, error) = Handle(context, f), f.arguments[1:]
        row, tensor, buffer = context.row(f, "results", number), handle.result(number), handle.written(number)
        with f.loop(0, row[Tensor.RANK]) as axis:
            (tensor + Tensor.SHAPE)[axis] = handle.frame[(row + PortRow.SLOTS)[axis]]
        attempt(f, "reserve", buffer, bytes_from(f, tensor), 0, error)
        tensor[Tensor.DATA] = handle.part("addresses")[row[PortRow.REGISTER]] = buffer[Buffer.ADDRESS]


def _emit_resume(context: Context) -> None:
    """`resume(handle, position, error)`, which calls the runner until it is done."""
    with context.module.function("resume", 3) as f:
        handle, position, error = Handle(context, f), f.variable(f.arguments[1]), f.arguments[2]
        frame, runner = handle.frame, f.symbol("scheduler").address() + context.artifact.scheduler.entries[0]
        with f.forever():
            frame[Frame.BUDGET] = NO_BUDGET
            status = f.call_address(runner, frame, position.value, handle.part("registers"))
            f.finish(Result.OK, status.equals(Status.DONE))
            position.value = frame[Frame.POSITION]
            with f.when(status.equals(Status.FAILED), rarely=True):
                _report_site(context, f, frame, error)
            with f.when(status >= Status.EVENTS):
                event = context.row(f, "events", status - int(Status.EVENTS))
                for kind in f.cases(event[0], list(Event)):
                    _handle(context, f, handle, kind, event, error)


def _report_site(context: Context, f: Function, frame: Pointer, error: Value) -> None:
    with (
        context.each(f, "sites") as (_, site),
        f.when(site[0].equals(frame[Frame.RECORD]) & site[1].equals(frame[Frame.SITE])),
    ):
        label, value, extent = text_at(f, site[2]), frame[Frame.VALUE], frame[Frame.EXTENT]
        fail(f, extent.equals(FAILED_ASSERTION), error, Result.RUN_FAILED, "%s", label)
        fail(f, extent.equals(FAILED_ON_VALUE), error, Result.RUN_FAILED, "%s %lld", label, value)
        fail(f, extent < 0, error, Result.RUN_FAILED, "%s: an integer was divided by zero", label)
        form = "%s: got index %lld, but axis %lld has %lld entries"
        fail(f, extent >= 0, error, Result.RUN_FAILED, form, label, value, site[3], extent)
    # Threads that fail at once may leave a mixed report.
    fail(f, f.constant(True, bool), error, Result.RUN_FAILED, "a kernel met a value that it cannot compute with")


def _handle(context: Context, f: Function, handle: Handle, kind: Event, event: Pointer, error: Value) -> None:
    frame = handle.frame
    match kind:
        case Event.FAIL:
            f.finish(event[1], error.equals(0))
            part, used = f.variable(event[2]), f.variable(0)
            with f.forever():
                pair = context.row(f, "messages", part.value)
                form = f.select(is_last := pair[1] < 0, f.word("%s"), f.word("%s%lld"))
                place, values = (error + used.value, MESSAGE_BYTES - used.value), (text_at(f, pair[0]), frame[pair[1]])
                used.value += f.libc("snprintf", *place, form, *values, returns_int=True, fixed=3)
                f.finish(event[1], is_last | ~used.value.within(MESSAGE_BYTES))
                part.value += 1
        case Event.MAKE_ROOM:
            attempt(f, "make_room", handle.words, frame[event[1]], error)
            f.give(_AGAIN)
        case Event.RESERVE:
            block, buffer = context.row(f, "blocks", event[1]), handle.buffer(event[1])
            address, capacity, need, is_kept = (block[word] for word in range(4))
            frame[capacity] = -1
            attempt(f, "reserve", buffer, frame[need], is_kept, error)
            frame[address], frame[capacity] = buffer[Buffer.ADDRESS], buffer[Buffer.CAPACITY]
        case Event.ALLOCATE:
            attempt(f, "place_result", handle.words, event[1], error)


def _emit_attempt(context: Context) -> None:
    """`attempt(handle, inputs, error)`."""
    with context.module.function("attempt", 3) as f:
        handle, inputs, error = Handle(context, f), f.words(f.arguments[1]), f.arguments[2]
        with context.each(f, "inputs") as (number, row):
            tensor = inputs + number * int(Tensor.SIZE)
            f.own("bind", handle.words, row, tensor + Tensor.SHAPE, tensor[Tensor.DATA])
        attempt(f, "make_room", handle.words, 0, error)
        with context.each(f, "states") as (number, row):
            copy_tensor(f, whole := f.local(Tensor.SIZE), state := handle.state(number))
            shape, axis, data = whole + Tensor.SHAPE, row[PortRow.AXIS], handle.held(number)[Buffer.ADDRESS]
            with f.when(axis >= 0):
                marker = f.local(2)
                marker[0], marker[1], shape[axis] = shape[axis], 0, state[StateRecord.ROOM]
                f.own("bind", handle.words, context.row(f, "markers", number), marker, data)
            f.own("bind", handle.words, row, shape, data)
        with f.when(handle.words[Model.IS_BOUND].equals(0)):
            attempt(f, "resume", handle.words, context.artifact.prologue, error)
            handle.words[Model.IS_BOUND] = 1
        with context.each(f, "results") as (number, row), f.when(row[PortRow.IS_EARLY].equals(1)):
            attempt(f, "place_result", handle.words, number, error)
        attempt(f, "resume", handle.words, context.artifact.start, error)


def _emit_run(context: Context) -> None:
    with context.exported("run", 4) as f:
        model, inputs, outputs, error = f.arguments
        refuse_null(f, error, model=model)
        refuse_null(f, error, **({"inputs": inputs} if context.count("inputs") else {}))
        refuse_null(f, error, **({"outputs": outputs} if context.outputs else {}))
        handle = Handle(context, f)

        def given(number: Value) -> Pointer:
            return f.words(inputs) + number * int(Tensor.SIZE)

        with context.each(f, "inputs") as (number, row):
            attempt(f, "check", row, tensor := given(number), error)
            count = f.own("product", tensor, 0, row[Tensor.RANK], 1)
            is_absent = tensor[Tensor.DATA].equals(0) & (count > 0)
            fail(f, is_absent, error, Result.BAD_INPUT, "the data of '%s' is NULL", text_at(f, row[Tensor.NAME]))
        # An output that comes back as an input must not be written over.
        with f.loop(0, context.outputs) as output:
            buffer, is_fed = handle.written(output), f.variable(0)
            with context.each(f, "inputs") as (number, _):
                offset = given(number)[Tensor.DATA] - buffer[Buffer.ADDRESS]
                is_fed.value = f.select(offset.within(buffer[Buffer.CAPACITY]), 1, is_fed.value)
            with f.when(is_fed.value.equals(1)):
                swap(buffer, handle.spare(output))
        with f.forever() as loop:
            result = f.own("attempt", model, inputs, error)
            f.leave(loop, result.equals(Result.OK))
            f.finish(result, result.differs(_AGAIN))
        # The spare is untouched until it is needed, and is allocated now so that no later run has to.
        with f.loop(0, context.outputs) as output:
            attempt(f, "reserve", handle.spare(output), bytes_from(f, handle.result(output)), 0, error)
        attempt(f, "keep_state", model, error)
        with f.loop(0, context.outputs) as output:
            copy_tensor(f, f.words(outputs) + output * int(Tensor.SIZE), handle.result(output))
