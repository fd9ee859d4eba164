"""IR text to object code, on other threads and through the cache; and object code to an image."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from ferrule.cache import OBJECTS, digest, read, write
from ferrule.llvm.linker import link
from ferrule.llvm.target import Target
from ferrule.runtime.image import Image, LoadedImage
from ferrule.runtime.system import unpinned, usable_cores
from ferrule.threads import Workers, uninterrupted

MOST_THREADS = 16

_own = threading.local()


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    """This thread's own. LLVM is safe on several threads as long as they share no machine and no context."""
    machines = vars(_own).setdefault("machines", {})
    if target not in machines:
        _initialize()
        family = llvm.Target.from_triple(target.triple)
        machines[target] = family.create_target_machine(
            target.processor, target.features, opt=2, reloc="pic", codemodel="small"
        )
    return machines[target]


def _optimized(text: str, target: Target) -> Any:
    """Kernels arrive vectorised and unrolled, so only variables and branches need tidying."""
    machine = _machine(target)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return module


def object_code(text: str, target: Target) -> bytes:
    """`TargetMachine.emit_object`, but without the one lock that llvmlite holds around every call into LLVM."""
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with ffi.OutputString() as error:
        if not (buffer := getattr(locked, "_cfn", locked)(_machine(target), _optimized(text, target), 1, error)):
            raise RuntimeError(str(error))
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def assembly(text: str, target: Target) -> str:
    return uninterrupted(lambda: _machine(target).emit_assembly(_optimized(text, target)))


class Batch:
    """Functions that are compiled while the caller writes more. Use it in a `with` block.

    Ctrl-C lands only on the main thread, so it cannot stop LLVM halfway.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.workers = target, Workers(min(usable_cores(), MOST_THREADS), "ferrule-llvm")
        self.numbers: dict[str, int] = {}
        self.codes: dict[str, bytes] = {}
        self.unfinished = 0

    def __enter__(self) -> Batch:
        return self

    def __exit__(self, *_: Any) -> None:
        self.workers.close()

    def add(self, text: str) -> int:
        """The number of a function among the image's entries. Its key hashes the IR, so a changed generator misses."""
        if text not in self.numbers:
            self.numbers[text], key = len(self.numbers), digest(f"{llvm.llvm_version_info} {self.target}", text)
            if (code := read(OBJECTS, key)) is not None:
                self.codes[text] = code
            else:
                self.unfinished += 1
                with unpinned():
                    self.workers.submit(partial(self._compile, key, text))
        return self.numbers[text]

    def _compile(self, key: str, text: str) -> None:
        self.codes[text] = object_code(text, self.target)
        write(OBJECTS, key, self.codes[text])

    def image(self, progress: Callable[[int, int], None] = lambda done, total: None) -> Image:
        while self.unfinished:
            progress(len(self.numbers) - self.unfinished, len(self.numbers))
            self.workers.wait_for_one()
            self.unfinished -= 1
        return link([self.codes[text] for text in self.numbers])


def function(text: str, target: Target, arguments: int) -> Callable[..., int]:
    """A builder's function, for Python to call."""
    with Batch(target) as batch:
        batch.add(text)
        image = LoadedImage(batch.image())
    call: Any = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)(image.entries[0])
    call.image = image  # The code lives as long as the function.
    return call
