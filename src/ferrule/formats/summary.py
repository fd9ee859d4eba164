"""What can be said of a stored graph without building it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule.ir import Parameter


@dataclass(frozen=True)
class Summary:
    name: str
    metadata: dict[str, Any]
    # A default here only says that there is one.
    parameters: list[Parameter]
    output_names: list[str]
