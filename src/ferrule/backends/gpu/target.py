"""What kernels need to know about a device."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.llvm.target import Target


@dataclass(frozen=True, kw_only=True)
class GpuTarget(Target):
    """`vector_bytes` is 4 where each work-item computes on scalars, as on a GPU."""

    # The most work-items in a group, and the local (shared) memory that one may use.
    max_group: int
    local_bytes: int
    has_float64: bool = True

    @property
    def converts_halves(self) -> bool:
        return True

    @property
    def is_processor(self) -> bool:
        """Whether work-items take turns on cores. Then vectors pay, and barriers and local memory only cost."""
        return self.vector_bytes > 4

    def lanes(self, itemsize: int = 4) -> int:
        return max(super().lanes(itemsize), 1)
