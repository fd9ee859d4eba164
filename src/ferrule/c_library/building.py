"""From a model to the files of a library."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from ferrule.backends.cpu import Cpu
from ferrule.c_library import sources
from ferrule.c_library.model import compile_model
from ferrule.c_library.native.object_file import object_file
from ferrule.c_library.native.processor import needed_features
from ferrule.c_library.tables import Tables
from ferrule.compiler.request import Request
from ferrule.compiler.source import Source
from ferrule.errors import UnsupportedError
from ferrule.files import atomic_write

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
# Each would hide a header or a function of the C library, such as time.h or timer_create, or is a target of CMake's.
_TAKEN = re.compile(
    r"pthread(_\w+)?|std(arg|atomic|bool|def|int|io|lib)|assert|complex|ctype|endian|errno|error|fcntl|features|fenv"
    r"|float|inttypes|limits|link|locale|malloc|math|memory|poll|regex|sched|search|semaphore|signal|strings?|threads"
    r"|time|unistd|wchar|cnd|epoll|memfd|mtx|sem|thrd|timer|timerfd|tss|all|clean|help|install|package|test|ferrule"
)


class Library(NamedTuple):
    """What `ferrule.build` wrote."""

    name: str
    object: Path
    header: Path
    weights: Path


def build_library(
    source: Source, has_state: bool, device: Cpu, request: Request, folder: str | os.PathLike[str], name: str | None
) -> Library:
    folder = Path(folder)
    name = _name_after(folder) if name is None else name
    if not isinstance(name, str) or not _NAME.fullmatch(name) or _TAKEN.fullmatch(name):
        raise UnsupportedError(
            f"a library cannot be named {name!r}; give up to 64 ASCII letters, digits and underscores that start with "
            "a letter and are no name of the C library or of CMake"
        )
    library = Library(name, *(folder / f"{name}{suffix}" for suffix in (".o", ".h", ".weights")))
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a library is written into a folder")
    if library.header.exists() and not library.header.read_bytes().startswith(sources.MARK.encode()):
        raise FileExistsError(f"{library.header} is not ferrule's and would be lost; choose another folder or name")

    tables = Tables(model := compile_model(source, has_state, device, request))
    features = needed_features(device.target, device.has_amx)
    code = object_file(name, tables, device.target, features)
    needs = " with ".join(filter(None, ["x86-64" if device.target.is_x86 else "AArch64", " ".join(features)]))

    folder.mkdir(parents=True, exist_ok=True)
    # None replaces an earlier build's file until all three are written.
    with atomic_write(library.header) as header, atomic_write(library.object) as object:
        header.write(sources.header(name, model, needs).encode())
        object.write(code)
        header.flush()
        object.flush()
        with atomic_write(library.weights) as weights:
            weights.write(tables.header)
            weights.writelines(tables.weights.body())
    for file_name, text in sources.example(name).items():
        if not (folder / file_name).exists():  # It is the user's to edit.
            with atomic_write(folder / file_name) as file:
                file.write(text.encode())
    return library


def _name_after(folder: Path) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", Path(os.path.abspath(folder)).name).strip("_")[:58]
    return name if _NAME.fullmatch(name) and not _TAKEN.fullmatch(name) else f"model_{name}".rstrip("_")
