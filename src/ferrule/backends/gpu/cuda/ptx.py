"""LLVM IR to PTX."""

from __future__ import annotations

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from ferrule.backends.gpu.target import GpuTarget
from ferrule.cache import OBJECTS, digest, read, write
from ferrule.threads import uninterrupted
from ferrule.version import __version__

LEAST_CAPABILITY = (7, 5)
# What a kernel may declare. More must be asked for at each launch.
MAX_SHARED_BYTES = 48 << 10


def target_for(capability: tuple[int, int], max_group: int = 1024, shared_bytes: int = MAX_SHARED_BYTES) -> GpuTarget:
    """No kernel needs more than sm_80, whose PTX the driver compiles for any later card."""
    processor, shared_bytes = "sm_80" if capability >= (8, 0) else "sm_75", min(shared_bytes, MAX_SHARED_BYTES)
    triple = "nvptx64-nvidia-cuda"
    return GpuTarget("cuda", triple, processor, "+ptx78", 4, 255, max_group=max_group, local_bytes=shared_bytes)


def is_turing(target: GpuTarget) -> bool:
    """Such cards have no asynchronous copies and no bfloat16, and their products are half as deep."""
    return target.processor == "sm_75"


@cache
def _machine(target: GpuTarget) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(target.processor, target.features, opt=2)


def _translated(text: str, target: GpuTarget) -> bytes:
    machine = _machine(target)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The whole pipeline, for it proves the alignments that let a thread move 16 bytes at once.
    tuning = llvm.create_pipeline_tuning_options(2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module).encode()


def assembly(text: str, target: GpuTarget) -> bytes:
    key = digest(f"{__version__} {llvm.llvm_version_info} {target}", text)
    if (code := read(OBJECTS, key)) is None:
        write(OBJECTS, key, code := uninterrupted(_translated, text, target))
    return code
