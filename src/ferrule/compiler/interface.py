"""What a run needs to know of a model, as plain data. A start from the cache reads this, and builds no graph."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ferrule.runtime.values import dtype_named

if TYPE_CHECKING:
    from ferrule.ir import DType, Graph, Output, Parameter


class InputType(NamedTuple):
    # As in `OpaqueType`.
    kind: str
    dtype_name: str | None
    # None if the rank is open. A size is a number; a symbol, as its name and a number; or None if it is computed.
    shape: tuple[int | tuple[str, int] | None, ...] | None
    text: str
    is_stored: bool

    @property
    def dtype(self) -> DType | None:
        return None if self.dtype_name is None else dtype_named(self.dtype_name)


class Interface(NamedTuple):
    name: str
    metadata: dict[str, Any]
    inputs: dict[str, InputType]
    output_names: list[str]

    @staticmethod
    def of(graph: Graph) -> Interface:
        parameters: Any = [value.op for value in graph.inputs.values()]
        return Interface(graph.name, graph.metadata, input_types(parameters), graph.output_names)

    def dump(self) -> bytes | None:
        """None if the metadata is more than Python's literals can spell."""
        plain = self.name, self.metadata, {name: tuple(type) for name, type in self.inputs.items()}, self.output_names
        try:
            ast.literal_eval(text := ascii(plain))
        except (ValueError, SyntaxError, RecursionError):
            return None
        return text.encode()

    @staticmethod
    def parse(content: bytes) -> Interface:
        name, metadata, inputs, output_names = ast.literal_eval(content.decode())
        return Interface(name, metadata, {name: InputType(*row) for name, row in inputs.items()}, output_names)


def input_types(parameters: Iterable[Parameter]) -> dict[str, InputType]:
    from ferrule.ir.sizes import as_symbol

    numbers: dict[Any, int] = {}

    def plain(size: Any) -> Any:
        if (symbol := as_symbol(size)) is None:
            return size if isinstance(size, int) else None
        return symbol.name, numbers.setdefault(symbol, len(numbers))

    return {
        op.label: InputType(
            getattr(op.type, "kind", "tensor"),
            None if op.type.dtype is None else op.type.dtype.name,
            tuple(map(plain, op.type.shape)) if hasattr(op.type, "shape") else None,
            str(op.type),
            op.default is not None,
        )
        for op in parameters
    }


def stand_ins(inputs: Mapping[str, InputType]) -> list[Output]:
    """Graph inputs of these types. A stored value is an empty array, which only says that there is one."""
    import numpy as np

    from ferrule.ir import OpaqueType, Parameter, TensorType
    from ferrule.ir.sizes import fresh_symbol

    symbols: dict[Any, Any] = {}

    def size(plain: Any) -> Any:
        if plain is None or isinstance(plain, int):
            return fresh_symbol() if plain is None else plain
        return symbols.setdefault(plain, fresh_symbol(plain[0]))

    def type_of(plain: Any) -> Any:
        if plain.shape is None:
            return OpaqueType(plain.kind, plain.dtype)
        return TensorType(plain.dtype, tuple(map(size, plain.shape)))

    return [Parameter(name, type_of(type), np.zeros(0) if type.is_stored else None)() for name, type in inputs.items()]
