"""What a compilation is asked for, and who may watch it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ferrule.ir import Output
    from ferrule.lower.control import Region
    from ferrule.lower.steps import Plan

Shapes = Mapping[str, Sequence[int | str]]


@dataclass(frozen=True)
class Request:
    # Sizes to fix, by input name.
    shapes: Shapes = field(default_factory=dict)
    # The inputs of a run that is waiting. Code depends on them only where it must.
    arguments: Sequence[Any] | None = None
    # The positions of inputs whose elements become constants.
    pinned: frozenset[int] = frozenset()
    # Whether to assume nothing that the model does not require.
    is_general: bool = False
    # Whether to compile past a size that depends on data. If not, that part waits for the size.
    looks_ahead: bool = True


class NeedsInputs(Exception):
    """The code depends on a run's inputs: on a rank or a size, or on the elements of those `pinned`."""

    def __init__(self, reason: str, pinned: Iterable[Output] = ()) -> None:
        super().__init__(reason)
        self.pinned = set(pinned)


class Observer:
    """Sees the stages of each compilation, and must not change them. One that starts again repeats its stages."""

    def specialized(self, region: Region) -> None:
        pass

    def rewritten(self, region: Region) -> None:
        pass

    def planned(self, plan: Plan) -> None:
        pass

    def built(self, part: int) -> None:
        """The last plan is now the executable whose steps have this `part` in a trace."""
