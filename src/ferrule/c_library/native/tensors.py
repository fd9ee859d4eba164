"""Describing tensors, measuring them, and checking those that a caller gives."""

from __future__ import annotations

from ferrule.c_library.layout import Result, Tensor
from ferrule.c_library.native.handle import Context, fail, text_at
from ferrule.codegen.runner import saturating_product
from ferrule.llvm.builder import Index, Pointer, Value
from ferrule.llvm.module import Function


def copy_tensor(f: Function, target: Pointer | Value, source: Pointer) -> None:
    f.libc("memmove", target, source, 8 * Tensor.SIZE)


def bytes_from(f: Function, tensor: Pointer, axis: Index = 0) -> Value:
    """Of one entry of the axes before `axis`. Sizes saturate, so that one which overflows cannot be allocated."""
    return f.own("product", tensor, axis, tensor[Tensor.RANK], tensor[Tensor.ELEMENT_SIZE])


def emit_tensors(context: Context) -> None:
    with context.module.function("product", 4) as f:
        tensor, (first, end, factor) = f.words(f.arguments[0]), f.arguments[1:]
        total = f.variable(factor)
        with f.loop(first, end) as axis:
            total.value = saturating_product(f, total.value, (tensor + Tensor.SHAPE)[axis])
        f.give(total.value)

    with context.module.function("describe", 2) as f:
        row, tensor = map(f.words, f.arguments)
        copy_tensor(f, tensor, row)
        tensor[Tensor.NAME] = text_at(f, row[Tensor.NAME])

    for name, table, count in (("input", "inputs", context.count("inputs")), ("output", "results", context.outputs)):
        with context.exported(name, 2) as f:
            index, address = f.arguments
            f.finish(Result.BAD_ARGUMENT, ~index.within(count) | address.equals(0))
            f.own("describe", context.row(f, table, index), address)

    with context.module.function("check", 3) as f:
        row, tensor, error = f.words(f.arguments[0]), f.words(f.arguments[1]), f.arguments[2]
        label = text_at(f, row[Tensor.NAME])
        for word, subject in ((Tensor.TYPE, "element type"), (Tensor.RANK, "rank")):
            found, wanted, form = tensor[word], row[word], f"'%s' has the {subject} %lld, and must have %lld"
            fail(f, found.differs(wanted), error, Result.BAD_INPUT, form, label, found, wanted)
        with f.loop(0, row[Tensor.RANK]) as axis:
            found, wanted = (tensor + Tensor.SHAPE)[axis], (row + Tensor.SHAPE)[axis]
            form = "axis %lld of '%s' has the size %lld; give every open size a value from 0 up"
            fail(f, found < 0, error, Result.BAD_INPUT, form, axis, label, found)
            form = "axis %lld of '%s' has the size %lld, and must have %lld"
            fail(f, (wanted >= 0) & found.differs(wanted), error, Result.BAD_INPUT, form, axis, label, found, wanted)
        is_astray = (tensor[Tensor.DATA] & (row[Tensor.ELEMENT_SIZE] - 1)).differs(0)
        fail(f, is_astray, error, Result.BAD_INPUT, "the data of '%s' is not aligned to its elements' size", label)
