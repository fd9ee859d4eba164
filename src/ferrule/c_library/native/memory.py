"""Memory. Buffers only grow, so a run at sizes that were seen before allocates nothing."""

from __future__ import annotations

from ferrule.c_library.layout import Buffer, Result
from ferrule.c_library.native.handle import attempt, fail
from ferrule.llvm.builder import Pointer
from ferrule.llvm.module import Module
from ferrule.runtime.system import HUGE_PAGE

_MADV_HUGEPAGE = 14
# The words of Linux's `struct sysinfo`, and those among them of the main memory and the swap space.
_SYSINFO_WORDS, _TOTAL_RAM, _TOTAL_SWAP = 16, 4, 8


def emit_memory(module: Module) -> None:
    with module.function("allocate", 3) as f:
        size, place, error = f.arguments
        is_large, is_possible = size >= HUGE_PAGE, f.variable(1)
        # Linux may promise more memory than it has, and kill the process that takes it at its word.
        with f.when(is_large), f.when(f.libc("sysinfo", info := f.local(_SYSINFO_WORDS), returns_int=True).equals(0)):
            is_possible.value = f.select(size > info[_TOTAL_RAM] + info[_TOTAL_SWAP], 0, 1)
        with f.when(is_possible.value.equals(1)):
            alignment = f.select(is_large, HUGE_PAGE, 128)
            refusal = f.libc("posix_memalign", found := f.local(1), alignment, f.greatest(size, 1), returns_int=True)
            with f.when(refusal.equals(0)):
                with f.when(is_large):
                    f.libc("madvise", found[0], size & -HUGE_PAGE, _MADV_HUGEPAGE)
                f.words(place)[0] = found[0]
                f.give(Result.OK)
        advice = "%lld bytes cannot be allocated; check the sizes of the inputs"
        fail(f, f.constant(True, bool), error, Result.NO_MEMORY, advice, size)

    # A buffer that is kept keeps its content, even if this fails.
    with module.function("reserve", 4) as f:
        buffer, (size, is_kept, error) = f.words(f.arguments[0]), f.arguments[1:]
        old, capacity = buffer[Buffer.ADDRESS], buffer[Buffer.CAPACITY]
        f.finish(Result.OK, old.differs(0) & (size <= capacity))
        with f.when(is_kept.equals(0)):
            f.libc("free", old)
            buffer[Buffer.ADDRESS] = buffer[Buffer.CAPACITY] = 0
        # Room to spare costs nothing until it is touched.
        granted, new = f.variable(f.greatest(size, capacity + capacity // 2)), f.local(1)
        with f.when(f.own("allocate", granted.value, new, 0).differs(Result.OK)):
            granted.value = size
            attempt(f, "allocate", size, new, error)
        with f.when(buffer[Buffer.ADDRESS].differs(0)):
            f.libc("memcpy", new[0], old, capacity)
            f.libc("free", old)
        buffer[Buffer.ADDRESS], buffer[Buffer.CAPACITY] = new[0], granted.value

    # A source of 0 stands for zeros.
    with module.function("copy_rows", 6) as f:
        target, target_pitch, source, source_pitch, rows, size = f.arguments
        f.finish(0, size.equals(0))
        with f.loop(0, rows) as row:
            with f.when(source.equals(0)):
                f.libc("memset", target + row * target_pitch, 0, size)
            with f.when(source.differs(0)):
                f.libc("memmove", target + row * target_pitch, source + row * source_pitch, size)


def swap(a: Pointer, b: Pointer) -> None:
    for word in (Buffer.ADDRESS, Buffer.CAPACITY):
        a[word], b[word] = b[word], a[word]
