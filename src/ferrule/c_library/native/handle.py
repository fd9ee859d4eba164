"""Where the parts of a handle lie, and what the library's functions share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ferrule.c_library.layout import MESSAGE_BYTES, Buffer, Model, Result, StateRecord, Tensor
from ferrule.c_library.tables import Tables
from ferrule.codegen.runner import TUPLE_ITEMS
from ferrule.llvm.builder import Index, Pointer, Value
from ferrule.llvm.module import Argument, Function, Module
from ferrule.runtime.abi import MAX_THREADS, Job, Pool

# O_RDONLY, O_CLOEXEC, and O_NONBLOCK so that a pipe is refused and not waited for.
OPEN_FLAGS = 0x80000 | 0x800
# Room for a `sem_t`, which takes at most four words, and then a `pthread_t`.
THREAD_WORDS = 8
# Each part has a pair of cache lines to start on.
_PART_WORDS = 16


class Context:
    """A library that is being written."""

    def __init__(self, name: str, tables: Tables, module: Module) -> None:
        self.name, self.tables, self.module, self.artifact = name, tables, module, tables.artifact
        artifact, results, states = tables.artifact, self.count("results"), self.count("states")
        self.outputs = results - states
        self.buffers = len(artifact.blocks) + 2 * results + states
        sizes = {
            "pool": Pool.JOBS + Job.SIZE,  # A handle has one caller, and so one job.
            "threads": THREAD_WORDS * MAX_THREADS,
            "frame": len(artifact.frame),
            "table": len(artifact.table),
            "registers": TUPLE_ITEMS + artifact.registers,
            "addresses": artifact.registers,
            "buffers": Buffer.SIZE * self.buffers,
            "results": Tensor.SIZE * results,
            "states": StateRecord.SIZE * states,
        }
        self.starts, self.words = dict[str, int](), int(Model.SIZE)
        for part, size in sizes.items():
            self.starts[part] = self.words
            self.words += size + -size % _PART_WORDS

    def count(self, table: str) -> int:
        return len(self.tables.rows[table])

    def row(self, f: Function, table: str, number: Index) -> Pointer:
        rows = self.tables.rows[table]
        return f.symbol(table) + number * (len(rows[0]) if rows else 0)

    @contextmanager
    def each(self, f: Function, table: str) -> Iterator[tuple[Any, Pointer]]:
        with f.loop(0, self.count(table)) as number:
            yield number, self.row(f, table, number)

    def exported(self, name: str, arguments: int) -> Any:
        return self.module.function(f"{self.name}_{name}", arguments, is_exported=True)


class Handle:
    """The handle that is a function's first argument, or that is at `address`."""

    def __init__(self, context: Context, f: Function, address: Value | None = None) -> None:
        self.context, self.words = context, f.words(f.arguments[0] if address is None else address)
        self.pool, self.frame = self.part("pool"), self.part("frame")

    def part(self, name: str) -> Pointer:
        return self.words + self.context.starts[name]

    def buffer(self, number: Index) -> Pointer:
        """The blocks' come first."""
        return self.part("buffers") + number * int(Buffer.SIZE)

    def result(self, number: Index) -> Pointer:
        return self.part("results") + number * int(Tensor.SIZE)

    def written(self, result: Index) -> Pointer:
        """The buffer that a run writes a result into."""
        return self.buffer(result * 2 + self.context.count("blocks"))

    def spare(self, result: Index) -> Pointer:
        """The buffer that keeps an earlier result which is now an input."""
        return self.written(result) + int(Buffer.SIZE)

    def state(self, number: Index) -> Pointer:
        return self.part("states") + number * int(StateRecord.SIZE)

    def held(self, state: Index) -> Pointer:
        return self.spare(state + self.context.outputs)

    def shown(self, state: Index) -> Pointer:
        """The buffer for a copy of a growing state that has no gaps."""
        return self.buffer(state + (self.context.buffers - self.context.count("states")))


def text_at(f: Function, offset: Value) -> Value:
    return f.symbol("texts").address() + offset


def say(f: Function, error: Value, form: str, *arguments: Argument) -> None:
    """`form` is for printf, so nothing from a model goes into it."""
    f.libc("snprintf", error, f.select(error.equals(0), 0, MESSAGE_BYTES), form, *arguments, fixed=3)


def fail(f: Function, condition: Value, error: Value, result: Result, form: str, *arguments: Argument) -> None:
    """If `condition` holds, return `result` with a message."""
    with f.when(condition, rarely=True):
        say(f, error, form, *arguments)
        f.give(result)


def refuse_null(f: Function, error: Value, **pointers: Value) -> None:
    for name, pointer in pointers.items():
        fail(f, pointer.equals(0), error, Result.BAD_ARGUMENT, "the argument `%s` is NULL", name)


def attempt(f: Function, name: str, *arguments: Argument) -> None:
    """Call one of the library's functions, and return its result unless that is OK."""
    result = f.own(name, *arguments)
    f.finish(result, result.differs(Result.OK))
