"""What to quantise, and how."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real

from ferrule.errors import UnsupportedError

_CHOICES = {
    "mode": ("dynamic", "static", "weights"),
    "calibration": ("minmax", "percentile", "mse"),
    "bits": (8, 4),
    "block_size": (16, 32, 64, 128, 256),
}


@dataclass(frozen=True)
class Settings:
    mode: str
    calibration: str = "minmax"
    percentile: float = 99.999
    bits: int = 8
    block_size: int = 32
    per_channel: bool = True
    # Seven bits for a weight, since ONNX Runtime's sums of eight saturate on x86 processors without VNNI.
    reduce_range: bool = False
    weight_type: str = "int8"
    # These two are for static activations. Dynamic ones are always uint8 with a zero point.
    activation_type: str = "uint8"
    symmetric: bool = False
    # Names of nodes, and op types. An empty `include` or `op_types` stands for all.
    include: frozenset[str] = frozenset()
    exclude: frozenset[str] = frozenset()
    op_types: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices or isinstance(value, float):
                raise UnsupportedError(f"{name}={value!r} is not possible; choose from {', '.join(map(str, choices))}")
        if self.bits != 8 and self.mode != "weights":
            raise UnsupportedError(f"{self.mode} quantisation has 8 bits; for {self.bits}, choose the mode 'weights'")
        if not isinstance(self.percentile, Real) or not 50 < self.percentile <= 100:
            raise UnsupportedError(f"percentile={self.percentile!r} is not possible; give one above 50, up to 100")
