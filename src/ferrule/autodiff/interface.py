"""What users call: gradients of graphs by name, and of values."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence

from ferrule.autodiff.regions import named_in_regions
from ferrule.autodiff.reverse import pull_back
from ferrule.autodiff.values import filled_like, may_be_float, once_typed
from ferrule.errors import GraphError, ShapeError
from ferrule.ir import Graph, Output, TensorType
from ferrule.ir.sizes import may_be_same
from ferrule.ops.derivatives import StopGradient


def grad(graph: Graph, of: str | None = None, wrt: str | Sequence[str] | None = None) -> Graph:
    """A graph with the same inputs, whose output "d_NAME" is the gradient of the sum of `of` for each NAME in `wrt`.

    Names are those of inputs, outputs, stored weights or values in between. By default `of` is the only output, and
    `wrt` is every floating-point input.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"grad takes a Graph, not {type(graph).__name__}; for values use ferrule.autodiff.gradients")
    graph = graph.copy()
    values = named_in_regions(graph) | graph.values()
    if of is None:
        if len(graph.output_names) != 1:
            raise GraphError(f"the graph has the outputs {graph.output_names}; say which to differentiate with of=")
        of = graph.output_names[0]
    if wrt is None:
        wrt = [name for name, value in graph.inputs.items() if may_be_float(value)]
    names = [wrt] if isinstance(wrt, str) else list(wrt)
    if not names or len(set(names)) != len(names):
        raise GraphError(f"wrt is {names}; name at least one floating-point value, and each only once")
    results = gradients(_named(values, of), [_named(values | graph.inputs, name) for name in names])
    labels = []
    for name in names:
        label = f"d_{name}"
        while label in graph.inputs or label in labels:
            label += "_"
        labels.append(label)
    return Graph(graph.inputs.values(), zip(labels, results, strict=True), graph.name)


def _named(values: Mapping[str, Output], name: str) -> Output:
    if not isinstance(name, str) or name not in values:
        close = difflib.get_close_matches(str(name), values)
        raise GraphError(
            f"the graph has no value named {name!r}; " + (f"try {close}" if close else "see graph.values()")
        )
    if not may_be_float(values[name]):
        raise GraphError(f"{name!r} is {values[name].type}, and only floating-point tensors have gradients")
    return values[name]


def gradients(y: Output, xs: Sequence[Output], seed: Output | None = None) -> list[Output]:
    """The gradient of `sum(y * seed)` for each of `xs`, with `seed` held fixed. It is all ones by default."""
    if isinstance(xs, Output):
        raise GraphError("xs must be a list of values; write gradients(y, [x])")
    for value in (y, *xs, *([] if seed is None else [seed])):
        if not isinstance(value, Output) or not may_be_float(value):
            raise GraphError(f"only floating-point graph values have gradients, and {value!r} is not one")
    if seed is None:
        seed = filled_like(y, 1)
    elif not _may_match(seed, y):
        raise ShapeError(f"the seed is {seed.type}, but must have the type of y, which is {y.type}")
    return pull_back([y], [seed], xs)


def _may_match(a: Output, b: Output) -> bool:
    if not isinstance(a.type, TensorType) or not isinstance(b.type, TensorType):
        return True
    return (a.dtype, a.rank) == (b.dtype, b.rank) and all(map(may_be_same, a.shape, b.shape))


def stop_gradient(x: Output) -> Output:
    """`x`, as a value that no gradient flows through."""
    return once_typed("StopGradient", StopGradient(), [x], x.type)
