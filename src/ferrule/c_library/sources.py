"""The header, the example and its CMake file."""

from __future__ import annotations

import re
from collections.abc import Iterable
from importlib.resources import files

from ferrule.c_library.layout import ELEMENT_TYPES, MAX_RANK, MESSAGE_BYTES
from ferrule.c_library.model import CompiledModel, Endpoint

# How every header starts, by which a later build knows that it may replace one.
MARK = "// Written by ferrule"


def header(name: str, model: CompiledModel, needs: str) -> str:
    states = [state.input for state in model.states]
    return _filled(
        "library.h",
        name,
        mark=MARK,
        needs=needs,
        max_rank=MAX_RANK,
        message_bytes=MESSAGE_BYTES,
        types=",\n".join(f"    FERRULE_{type.upper()} = {number}" for type, number in ELEMENT_TYPES.items()),
        **{
            kind: f"{_listed(endpoints)}#define {name.upper()}_{kind.upper()} {len(endpoints)}"
            for kind, endpoints in (("inputs", model.inputs), ("outputs", model.outputs), ("states", states))
        },
    )


def example(name: str) -> dict[str, str]:
    """By file name. They depend on the library's name alone, so they outlast a change of the model."""
    return {file: _filled(file, name) for file in ("example.c", "CMakeLists.txt")}


def _listed(endpoints: Iterable[Endpoint]) -> str:
    return "".join(f"// {_comment(f'{n}: {each.name!r} {each.type}')}\n" for n, each in enumerate(endpoints))


def _comment(text: str) -> str:
    """One line of ASCII with no trigraph. It ends with a shape's bracket, so it cannot run on into the next."""
    return re.sub(r"[^ -~]", lambda found: ascii(found[0])[1:-1], text).replace("??", "?\\x3f")


def _filled(template: str, name: str, **values: object) -> str:
    text = (files(__package__) / "templates" / f"{template}.in").read_text(encoding="utf-8")
    values |= {"name": name, "NAME": name.upper()}
    return re.sub(r"@(\w+)@", lambda found: str(values[found[1]]), text)
