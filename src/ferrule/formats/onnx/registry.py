"""The table of ONNX ops. Versions end here: an entry builds plain ferrule ops for one range of opsets.

An entry's positional parameters are the node's inputs (None where one is left out), and its keyword-only parameters
are the attributes: ints, floats, str, tuples of those, arrays for tensors, and the protobuf message for anything
else. An attribute that the signature lacks is an error. An entry that names `output_count` is told how many outputs
the node has. It returns an `Output` or a sequence of them, of which the node takes the first `output_count`.

An entry that needs a rank, a size or the elements of an input simply asks. If the answer is not known yet the question
raises `Undecided`, the node is kept as a `Deferred` op, and the entry is called again when the model is compiled.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ferrule.ir import Output

Builder = Callable[..., Output | Sequence[Output]]
AnyBuilder = TypeVar("AnyBuilder", bound=Builder)


@dataclass(frozen=True)
class Entry:
    build: Builder
    since: int

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.build)


ENTRIES: dict[tuple[str, str], list[Entry]] = {}


def onnx_op(*names: str, since: int = 1, domain: str = "") -> Callable[[AnyBuilder], AnyBuilder]:
    """Register an entry for the opsets from `since` up to the next entry of the same name."""

    def register(build: AnyBuilder) -> AnyBuilder:
        for name in names:
            versions = ENTRIES.setdefault((domain, name), [])
            versions.append(Entry(build, since))
            versions.sort(key=lambda entry: -entry.since)
        return build

    return register


def find_entry(domain: str, name: str, opset: int) -> Entry | None:
    return next((entry for entry in ENTRIES.get((domain, name), ()) if entry.since <= opset), None)
