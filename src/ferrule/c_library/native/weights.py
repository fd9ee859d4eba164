"""Reading and checking the weights. They are read and not mapped, for the reasons that the cache has."""

from __future__ import annotations

from enum import IntEnum

from ferrule.c_library.layout import Model, Result
from ferrule.c_library.native.handle import OPEN_FLAGS, Context, Handle, attempt, fail, say
from ferrule.c_library.weights_file import ALIGNMENT, HEADER_BYTES, MAGIC
from ferrule.llvm.builder import Value
from ferrule.llvm.module import Function
from ferrule.runtime.system import HUGE_PAGE
from ferrule.runtime.weights import BYTES_A_READER, MOST_READERS

# Each piece is summed while it is in the cache.
_PIECE_BYTES = 256 << 10
_SEEK_END = 2


class _Reading(IntEnum):
    """What readers share. With no file, the weights are in memory already."""

    FILE, MEMORY, NEXT, SUM, FAILURES, SIZE = range(6)


def emit_weights(context: Context) -> None:
    _emit_reader(context)
    _emit_take_weights(context)

    # `read_weights(handle, path, threads, error)`
    with context.module.function("read_weights", 4) as f:
        model, path, threads, error = f.arguments
        file = f.libc("open", path, OPEN_FLAGS, returns_int=True, fixed=2)
        fail(f, file < 0, error, Result.BAD_WEIGHTS, "%s cannot be opened: %m", path)
        result, header = f.variable(int(Result.BAD_WEIGHTS)), f.local(HEADER_BYTES // 8)
        with f.when((count := f.libc("pread", file, header, HEADER_BYTES, 0)) < 0):
            say(f, error, "%s cannot be read: %m", path)
        with f.when(count >= 0):
            size = f.select(count < HEADER_BYTES, count, f.libc("lseek", file, 0, _SEEK_END))
            result.value = f.own("check_header", header, size, path, error)
        with f.when(result.value.equals(Result.OK)):
            result.value = f.own("allocate", context.tables.weights.size, f.words(model) + Model.OWN_WEIGHTS, error)
        with f.when(result.value.equals(Result.OK)):
            result.value = f.own("take_weights", model, file, f.words(model)[Model.OWN_WEIGHTS], threads, path, error)
        f.libc("close", file)
        f.give(result.value)

    # `borrow_weights(handle, memory, size, threads, error)`
    with context.module.function("borrow_weights", 5) as f:
        model, memory, size, threads, error = f.arguments
        form = f"the weights must be aligned to {ALIGNMENT} bytes"
        fail(f, (memory % ALIGNMENT).differs(0), error, Result.BAD_ARGUMENT, form)
        attempt(f, "check_header", memory, size, "the memory", error)
        attempt(f, "take_weights", model, -1, memory, threads, "the memory", error)

    with context.module.function("check_header", 4) as f:
        start, size, source, error = f.arguments
        whole, form = context.tables.weights.size, "%s does not hold weights that `ferrule build` wrote"
        fail(f, size < HEADER_BYTES, error, Result.BAD_WEIGHTS, form, source)
        fail(f, _differs(f, start, len(MAGIC)), error, Result.BAD_WEIGHTS, form, source)
        form = "%s holds the weights of another build; use those that were written with %s.o"
        fail(f, _differs(f, start, HEADER_BYTES), error, Result.BAD_WEIGHTS, form, source, context.name)
        form = "%s has %lld bytes where the weights have %lld; copy them again"
        fail(f, size.differs(whole), error, Result.BAD_WEIGHTS, form, source, size, whole)


def _differs(f: Function, header: Value, size: int) -> Value:
    return f.libc("memcmp", header, f.symbol("header"), size, returns_int=True).differs(0)


def _emit_reader(context: Context) -> None:
    """A thread's function. It takes one huge page at a time."""
    with context.module.function("reader", 1) as f:
        shared, size, total = f.words(f.arguments[0]), context.tables.weights.size, f.variable(0)
        file, memory = shared[_Reading.FILE], shared[_Reading.MEMORY]
        with f.forever() as pages:
            page = (shared + _Reading.NEXT).update_atomic("add", HUGE_PAGE)
            f.leave(pages, page >= size)
            with f.loop(page, f.least(page + HUGE_PAGE, size), _PIECE_BYTES) as piece:
                start, end = f.greatest(piece, HEADER_BYTES), f.least(piece + _PIECE_BYTES, size)
                done = f.variable(start)
                with f.forever() as reading:
                    f.leave(reading, (file < 0) | (done.value >= end))
                    count = f.libc("pread", file, memory + done.value, end - done.value, done.value)
                    with f.when(count <= 0):
                        (shared + _Reading.FAILURES).update_atomic("add", 1)
                        f.give(0)
                    done.value += count
                with f.loop(start // 8, end // 8, 8) as line:
                    terms = [f.words(memory)[line + n] * (line * 2 + (2 * n + 1)) for n in range(8)]
                    total.value += sum(terms[1:], terms[0])
        (shared + _Reading.SUM).update_atomic("add", total.value)


def _emit_take_weights(context: Context) -> None:
    """`take_weights(handle, file, memory, threads, source, error)`."""
    weights = context.tables.weights
    with context.module.function("take_weights", 6) as f:
        handle, (file, memory, threads, source, error) = Handle(context, f), f.arguments[1:]
        shared, helpers, started = f.local(_Reading.SIZE), f.local(MOST_READERS), f.variable(0)
        f.libc("memset", shared, 0, 8 * _Reading.SIZE)
        shared[_Reading.FILE], shared[_Reading.MEMORY] = file, memory
        with f.loop(0, f.least(threads - 1, min(weights.size // BYTES_A_READER, MOST_READERS))):
            started.value += f.own("start_thread", helpers + started.value, f.symbol("reader"), shared)
        f.own("reader", shared)
        with f.loop(0, started.value) as number:
            f.libc("pthread_join", helpers[number], 0)
        fail(f, shared[_Reading.FAILURES] > 0, error, Result.BAD_WEIGHTS, "%s cannot be read to its end", source)
        form = "%s is damaged; copy the weights again"
        fail(f, shared[_Reading.SUM].differs(weights.checksum), error, Result.BAD_WEIGHTS, form, source)
        handle.words[Model.WEIGHTS] = memory
        with context.each(f, "weights") as (_, row):
            handle.frame[row[0]] = memory + row[1]
