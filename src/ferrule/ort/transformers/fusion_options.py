"""The optimiser's settings. They are only remembered, since ferrule fuses when it compiles."""

from __future__ import annotations

from typing import Any


class FusionOptions:
    def __init__(self, model_type: str) -> None:
        self.model_type = model_type

    @staticmethod
    def parse(args: Any) -> FusionOptions:
        options = FusionOptions(args.model_type)
        vars(options).update(vars(args))
        return options
