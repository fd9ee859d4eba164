"""The whole library, as one relocatable ELF object. It has no writable data."""

from __future__ import annotations

import numpy as np

from ferrule.c_library.native.handle import Context
from ferrule.c_library.native.lifetime import emit_lifetime
from ferrule.c_library.native.memory import emit_memory
from ferrule.c_library.native.processor import emit_check_processor
from ferrule.c_library.native.running import emit_running
from ferrule.c_library.native.state import emit_state
from ferrule.c_library.native.tensors import emit_tensors
from ferrule.c_library.native.threads import emit_threads
from ferrule.c_library.native.weights import emit_weights
from ferrule.c_library.tables import Tables
from ferrule.c_library.targets import baseline
from ferrule.llvm import jit
from ferrule.llvm.module import Module
from ferrule.llvm.target import Target
from ferrule.threads import uninterrupted


def object_file(name: str, tables: Tables, target: Target, features: list[str]) -> bytes:
    module, artifact = Module(baseline(target)), tables.artifact
    module.image("kernels", artifact.image)
    module.image("scheduler", artifact.scheduler)
    # The table has only numbers of slots and positions, so half a word holds each.
    module.constant("table", artifact.table.astype("<i4").tobytes())
    module.constant("frame", artifact.frame.tobytes())
    module.constant("texts", bytes(tables.texts))
    module.constant("header", tables.header)
    for table, rows in tables.rows.items():
        module.constant(table, np.array(rows, "<i8").tobytes())

    emit_check_processor(module, features)
    emit_memory(module)
    context = Context(name, tables, module)
    for emit in (emit_tensors, emit_threads, emit_weights, emit_state, emit_running, emit_lifetime):
        emit(context)
    return uninterrupted(jit.object_code, module.text(), module.target)
