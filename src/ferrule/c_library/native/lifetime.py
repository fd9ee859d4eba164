"""Making and destroying a handle."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.c_library.layout import Buffer, Model, Result
from ferrule.c_library.native.handle import Context, Handle, attempt, fail, refuse_null
from ferrule.codegen.runner import ARRAY_DATA, TUPLE_ITEMS
from ferrule.ir.types import INT32, INT64
from ferrule.llvm.builder import Value
from ferrule.llvm.module import Function
from ferrule.runtime.abi import Frame


def emit_lifetime(context: Context) -> None:
    _emit_load(context)

    with context.module.function("destroy", 1) as f:
        f.finish(0, f.arguments[0].equals(0))
        handle = Handle(context, f)
        f.own("stop_workers", handle.words)
        with f.loop(0, context.buffers) as number:
            f.libc("free", handle.buffer(number)[Buffer.ADDRESS])
        f.libc("free", handle.words[Model.OWN_WEIGHTS])
        f.libc("free", handle.words)

    with context.exported("destroy", 1) as f:
        f.own("destroy", *f.arguments)
    with context.exported("create", 4) as f:
        _create(context, f, "read_weights", f.arguments[:1])
    with context.exported("create_from_memory", 5) as f:
        _create(context, f, "borrow_weights", f.arguments[:2])


def _create(context: Context, f: Function, loader: str, weights: Sequence[Value]) -> None:
    asked, place, error = f.arguments[-3:]
    refuse_null(f, error, model=place)
    f.words(place)[0] = 0
    refuse_null(f, error, weights=weights[0])
    form = "%lld threads are not possible; give 1 or more, or 0 for every core"
    fail(f, asked < 0, error, Result.BAD_ARGUMENT, form, asked)
    attempt(f, "check_processor", error)
    attempt(f, "allocate", 8 * context.words, found := f.local(1), error)
    model, threads = found[0], f.own("thread_count", asked)
    f.own("load", model)
    for name, arguments in ((loader, [*weights, threads]), ("reset", [])):
        with f.when((result := f.own(name, model, *arguments, error)).differs(Result.OK)):
            f.own("destroy", model)
            f.give(result)
    f.own("start_workers", model, threads)
    f.words(place)[0] = model


def _emit_load(context: Context) -> None:
    """`load(handle)`, which gives it a frame, a table with the kernels' addresses, and registers."""
    artifact = context.artifact
    with context.module.function("load", 1) as f:
        handle = Handle(context, f)
        table = handle.part("table")
        f.libc("memset", handle.words, 0, 8 * context.words)
        f.libc("memcpy", handle.frame, f.symbol("frame"), artifact.frame.nbytes)
        handle.frame[Frame.TABLE] = table.address()
        with f.loop(0, len(artifact.table)) as position:
            table[position] = f.symbol("table").of(INT32)[position].to(INT64)
        with context.each(f, "functions") as (_, row):
            table[row[0]] = f.symbol("kernels").address() + row[1]
        # The runner expects a tuple of arrays, and reads nothing of one but the address of its elements.
        with f.loop(0, artifact.registers) as number:
            handle.part("registers")[number + TUPLE_ITEMS] = (
                handle.part("addresses") + (number - ARRAY_DATA)
            ).address()
        with context.each(f, "results") as (number, row):
            f.own("describe", row, handle.result(number))
