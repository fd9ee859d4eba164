"""A plan and its code as the words of a table of steps, with holes for sizes, buffers, weights and functions."""

from __future__ import annotations

from dataclasses import dataclass, field

from ferrule.backends.device import StepInfo
from ferrule.ir import Array, DType, Size
from ferrule.lower.formula import ErrorSite


@dataclass
class StepTable:
    """Holds no address, so that another process can use it. Sizes are given as numbers into `sizes`."""

    sizes: list[Size] = field(default_factory=list)
    # Each word is the sum of these three: itself, a size, and the offset of a temporary (-1 for none).
    words: list[tuple[int, int, int]] = field(default_factory=list)
    # Words to which the address of a function, or of some of `constants`, is added.
    functions: list[tuple[int, str]] = field(default_factory=list)
    constant_uses: list[tuple[int, int]] = field(default_factory=list)
    constants: list[Array] = field(default_factory=list)
    # For each kernel's record: its position, and the cost of a unit and its scratch bytes as sizes.
    launches: list[tuple[int, int, int]] = field(default_factory=list)
    sites: dict[int, list[ErrorSite]] = field(default_factory=dict)
    work: list[StepInfo] = field(default_factory=list)
    temporaries: list[int] = field(default_factory=list)
    events: list[tuple[bool, int]] = field(default_factory=list)
    outputs: list[tuple[tuple[int, ...], DType]] = field(default_factory=list)
    arrays: int = 0
    bases: int = 0
