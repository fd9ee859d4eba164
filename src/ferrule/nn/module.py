"""The base of layers and models."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import Any, Self

from ferrule.errors import FeedError, GraphError, ModelError, ShapeError
from ferrule.formats.variables import TRAINABLE
from ferrule.ir import Array, Graph, Output, Size
from ferrule.nn.calls import Call, first_call, named_outputs
from ferrule.nn.initializers import InitializerLike, first_value
from ferrule.nn.ports import Feeds, Signature
from ferrule.nn.samples import normalized
from ferrule.nn.variables import Trace, Variable, current_trace


class Module:
    """Holds layers and variables as attributes, also inside lists, tuples and dicts. Subclasses write `__call__`."""

    _signature: Signature | None = None
    # The columns and categories of each table that it was trained on.
    _columns: Mapping[str, list[str]] = {}
    # A checkpoint's values for the variables that this layer has yet to make.
    _restored: dict[str, Array] | None = None
    _makes_variables = True

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        raise GraphError(f"{type(self).__name__} does not say what it computes; give it a __call__ method")

    def variable(
        self,
        name: str,
        shape: Iterable[Size],
        initializer: InitializerLike = "glorot_uniform",
        *,
        fans: tuple[Size, Size] | None = None,
        trainable: bool = True,
    ) -> Output:
        """The value of the attribute `name`, a variable that is made on first use.

        `fans` counts the inputs and the outputs of one unit. By default they are the last two sizes.
        """
        sizes: Any = tuple(map(current_trace().settle, shape))
        label, shown = f"{type(self).__name__}.{name}", f"[{', '.join(map(str, sizes))}]"
        if not all(hasattr(size, "__index__") and size >= 0 for size in sizes):
            raise ShapeError(f"{label} would have the shape {shown}; a weight needs fixed sizes from 0 up")
        held = vars(self).get(name)
        if not isinstance(held, Variable):
            counts: Any = fans or (1, 1, *sizes)[-2:]
            if (array := self._restored_value(name, label, sizes)) is None:
                array = first_value(initializer, sizes, counts, current_trace().generator(label))
            held = Variable(array, trainable and not getattr(self, "_frozen", False), label)
            setattr(self, name, held)
        if held.shape != sizes:
            raise ShapeError(f"{held!r} was made for other inputs than these, which need {shown}; use another layer")
        return held()

    def _restored_value(self, name: str, label: str, shape: tuple[int, ...]) -> Array | None:
        if self._restored is None:
            return None
        if name not in self._restored:
            warnings.warn(f"the restored checkpoint holds nothing for {label}, which starts untrained", stacklevel=3)
            return None
        _require_shape(label, self._restored[name], shape)
        return self._restored.pop(name)

    def variables(self) -> dict[str, Variable]:
        """By the path of attributes that leads to each. Layers make theirs when first called."""
        return {name: item for name, item in _walk(self, "", set()) if isinstance(item, Variable)}

    def freeze(self, pattern: str | None = None) -> Self:
        """Keep later steps from training the variables whose names match a shell pattern; by default all, for good."""
        variables = self.variables()
        for name in variables if pattern is None else matching([pattern], variables):
            variables[name].trainable = False
        if pattern is None:
            for _, item in _walk(self, "", set()):
                item._frozen = True
        return self

    def graph(self, example: Any = None, *, dynamic: bool | None = None) -> Graph:
        """The model for inference, with its present weights, and inputs like `example` or like its training data.

        If `dynamic`, every size that the weights allow is open. By default that is so if sizes varied in training.
        """
        signature = (
            self._known_signature() if example is None else Signature(self, normalized(example, "the example")[0])
        )
        dynamic = signature.has_varied if dynamic is None else dynamic
        call = first_call(lambda signature, trace: Call(self, signature, trace), signature, Trace(seed=0), dynamic)
        if example is not None:
            self._signature = call.signature
        for variable, name in names_of(self, call.trace.values).items():
            call.trace.values[variable].named(name).rt_info[TRAINABLE] = variable.trainable
        return Graph(call.inputs, named_outputs(call.results), type(self).__name__)

    def remember(self, signature: Signature, trains: bool) -> None:
        """Take note of the form of the data, for `graph` and `feeds`. A step's goes on noting what it is fed."""
        if (earlier := self._signature) is None or earlier.structure != signature.structure:
            self._signature = signature
        elif trains:
            signature.has_varied = earlier.has_varied or earlier.shapes != signature.shapes
            self._signature = signature

    def check_columns(self, columns: Mapping[str, list[str]], trains: bool) -> None:
        """Tables must keep their columns and categories, in order, or the weights would meet other features."""
        for path, names in columns.items():
            for old, new in zip_longest(self._columns.get(path, names), names):
                if old != new:
                    raise FeedError(
                        f"{path} has {new!r} where the model was trained on {old!r}; give the same columns in the "
                        "same order, and categories of one pandas.CategoricalDtype"
                    )
        if trains:
            self._columns = {**self._columns, **columns}

    def feeds(self, batch: Any) -> dict[str, Array]:
        """A batch as the arrays that `graph()`, or a file saved from it, takes."""
        signature = self._known_signature()
        feeds: Feeds = {}
        for port, leaf in zip(signature.ports, signature.flatten(normalized(batch)[0]), strict=True):
            port.feed(leaf, feeds, False)
        return feeds

    def _known_signature(self) -> Signature:
        if self._signature is None:
            raise GraphError(f"{type(self).__name__} has met no data yet; train it, or call graph() with a batch")
        return self._signature

    def _children(self) -> Iterable[tuple[Any, Any]]:
        return vars(self).items()


def _walk(item: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if not isinstance(item, Module | Variable | list | tuple | dict) or id(item) in seen:
        return
    seen.add(id(item))
    if isinstance(item, Module | Variable):
        yield path, item
    if not isinstance(item, Variable):
        pairs = (
            item._children()
            if isinstance(item, Module)
            else item.items()
            if isinstance(item, dict)
            else enumerate(item)
        )
        for key, child in pairs:
            yield from _walk(child, f"{path}.{key}" if path else str(key), seen)


def names_of(model: Any, used: Iterable[Variable]) -> dict[Variable, str]:
    """A variable that no attribute leads to, as in a plain function, is known by when it is first used."""
    paths = {variable: name for name, variable in model.variables().items()} if isinstance(model, Module) else {}
    return {variable: paths.get(variable, f"{variable.name}#{index}") for index, variable in enumerate(used)}


def restore_variables(model: Any, arrays: Mapping[str, Array]) -> set[str]:
    """Give each array to the variable at its path, or to the layer that will make it. Returns the paths it found."""
    items = dict(_walk(model, "", set())) if isinstance(model, Module) else {}
    made = {path: item for path, item in items.items() if isinstance(item, Variable) and path in arrays}
    for path, variable in made.items():
        _require_shape(path, arrays[path], variable.shape)
    for path, variable in made.items():
        variable.value = arrays[path]
    waiting: dict[str, dict[str, Array]] = {
        path: {} for path, item in items.items() if isinstance(item, Module) and item._makes_variables
    }
    found = set(made)
    for path in arrays.keys() - found:
        owner, _, name = path.rpartition(".")
        if owner in waiting and "#" not in name:
            waiting[owner][name] = arrays[path]
            found.add(path)
    for path, values in waiting.items():
        items[path]._restored = values
    return found


def _require_shape(name: str, restored: Array, shape: tuple[int, ...]) -> None:
    if restored.shape != shape:
        raise ModelError(
            f"the checkpoint holds {restored.shape} for {name}, where this model has {shape}; "
            "use the model and the data that it was made with"
        )


def matching(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            listed = ", ".join(map(repr, list(names)[-12:])) or "none yet, since layers make them when first called"
            raise GraphError(f"no weight's name matches {pattern!r}; among them are {listed}")
        chosen |= found
    return [name for name in names if name in chosen]


class Sequential(Module):
    """Layers or functions, each applied to the result of the one before."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for layer in layers:
            if not callable(layer) or isinstance(layer, type):
                raise GraphError(f"Sequential takes layers and functions, one an argument, not {layer!r}")
        self.layers = list(layers)

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, index: int) -> Any:
        return self.layers[index]

    def _children(self) -> Iterable[tuple[Any, Any]]:
        return [*enumerate(self.layers), *super()._children()]
