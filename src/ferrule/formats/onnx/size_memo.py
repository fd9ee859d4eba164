"""Arithmetic on sizes that was done before. Exporters repeat it in every layer, and it is most of their nodes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ferrule.formats.onnx.records import NodeRecord
from ferrule.ir import Op, Output
from ferrule.ops.known import SMALL
from ferrule.ops.sources import Constant, Sizes


class SizeMemo:
    """For the nodes of one graph that turn small known integers into others: the op that each folded into."""

    def __init__(self) -> None:
        self._ops: dict[Hashable, Op] = {}

    @staticmethod
    def key(node: NodeRecord, values: Sequence[Output | None]) -> Hashable | None:
        """All that decides the node's result, or None if it is not such a node."""
        if len(node.outputs) != 1:
            return None
        contents = []
        for value in values:
            if value is None or (content := _content(value.op)) is None:
                return None
            contents.append(content)
        # The reader makes one object of equal attributes, and the graph's record keeps it alive.
        attributes = (*node.attributes, *map(id, node.attributes.values()))
        return node.domain, node.op_type, node.overload, attributes, *contents

    def get(self, key: Hashable | None) -> Op | None:
        return self._ops.get(key)

    def remember(self, key: Hashable | None, values: Sequence[Output | None], results: Sequence[Output]) -> None:
        # A node that passes an input on must do so again, and not make a new value.
        if key is not None and _content(results[0].op) is not None and results[0] not in values:
            self._ops[key] = results[0].op


def _content(op: Op) -> Hashable | None:
    if isinstance(op, Constant) and (array := op.value).size <= SMALL and array.dtype.kind in "iub":
        return array.dtype, array.shape, array.tobytes()
    return op if isinstance(op, Sizes) else None
