"""IR text to object code, and object code to an address that can be called. Callers hold the compiler's lock."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from ferrule.cache import OBJECTS, digest, read, write
from ferrule.llvm.image import LoadedImage
from ferrule.llvm.linker import link
from ferrule.llvm.target import Target

# Code is never unloaded: programs share it, and a worker may still be inside it when the process exits.
_loaded: dict[str, LoadedImage] = {}


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.processor, target.features, opt=2, reloc="pic", codemodel="small")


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
    return _machine(target).emit_object(_optimized(text, target))


def assembly(text: str, target: Target) -> str:
    return _machine(target).emit_assembly(_optimized(text, target))


def load(text: str, target: Target) -> str:
    """Make the function `main` callable, and return its key. That hashes the IR, so a changed generator is a miss."""
    key = digest(f"{llvm.llvm_version_info} {target}", text)
    if not load_cached(key, target):
        with ThreadPoolExecutor(1) as thread:  # Ctrl-C lands only on the main thread, so it cannot stop LLVM halfway.
            code = thread.submit(object_code, text, target).result()
        write(OBJECTS, key, code)
        _link(key, code)
    return key


def load_cached(key: str, target: Target) -> bool:
    if key not in _loaded and (code := read(OBJECTS, key)) is not None:
        _link(key, code)
    return key in _loaded


def address(key: str) -> int:
    return _loaded[key].entries[0]


@cache
def function(address: int, arguments: int) -> Callable[..., int]:
    """A builder's function, for Python to call."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)(address)


def _link(key: str, code: bytes) -> None:
    _loaded[key] = LoadedImage(link([code]))
