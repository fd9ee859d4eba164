"""A FlatGraph under construction: variables and nodes with ids and unique names, and the shapes of control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ferrule.errors import UnsupportedError
from ferrule.formats.samediff.arrays import number_of
from ferrule.formats.samediff.entries.arithmetic import GIVE_BOOLEANS
from ferrule.formats.samediff.entries.reductions import ALL_AXES, REDUCTIONS, keeps_axes
from ferrule.formats.samediff.entries.registry import ENTRIES
from ferrule.formats.samediff.linking import WITH_SCALAR_SETTING, with_order_negated
from ferrule.formats.samediff.naming import CUSTOM, JAVA_NAMES, SCALAR_FAMILIES, name_hash, numbered_ops
from ferrule.formats.samediff.records import Arguments, FlatGraph, FlatNode, TensorId, Variable
from ferrule.ir import DType
from ferrule.ir.types import BOOL, FLOAT32, is_float

# The families of ops on two tensors. Only their hashed forms broadcast, so those are written where they exist.
_PAIRWISE_FAMILIES = {False: (14, 15, 20), True: (5,)}
_NEED_INTEGERS = ("bitwise_and", "bitwise_or", "bitwise_xor", "toggle_bits", "shift_bits", "rshift_bits", "bitcast")


class Tensor(NamedTuple):
    id: TensorId
    dtype: DType | None


@cache
def _numbers(is_legacy: bool) -> dict[str, tuple[int, int]]:
    families = (*_PAIRWISE_FAMILIES[is_legacy], *SCALAR_FAMILIES[is_legacy])
    return {
        name: key
        for key, name in numbered_ops(is_legacy).items()
        if (key[0] not in families or name in ("fmod", *WITH_SCALAR_SETTING)) and name != "identity"
    }


class Draft:
    def __init__(self, is_legacy: bool, reserved: Iterable[str]) -> None:
        self.is_legacy = is_legacy
        self.variables: dict[TensorId, Variable] = {}
        self.nodes: list[FlatNode] = []
        self._ids, self._taken = count(1), set(reserved)
        self._unnamed: set[TensorId] = set()
        # Inside a branch or a loop: a tensor that is live only there, and the constants that wait for each such.
        self._pivot: Tensor | None = None
        self._gated: dict[TensorId, list[TensorId]] = {}

    def add(self, variable: Variable, id: TensorId | None = None) -> Tensor:
        """A variable whose name is empty gets one from `with_names`, or else a made-up one."""
        id, dtype = id or (next(self._ids), 0), variable.dtype
        if self.is_legacy and dtype is not None and is_float(dtype) and dtype != FLOAT32:
            raise UnsupportedError(f"{dtype.name} in the legacy layout")
        self.variables[id] = replace(variable, id=id)
        if not variable.name:
            self._unnamed.add(id)
        return Tensor(id, dtype)

    def with_names(self, tensor: Tensor, names: Sequence[str]) -> Tensor:
        """A variable has one name, so each further one takes an identity. Readers add `name:0` themselves."""
        for name in names:
            if name and self._taken.isdisjoint({name, name.removesuffix(":0")}):
                tensor = tensor if tensor.id in self._unnamed else self.op("identity", [tensor])
                self.name(tensor, name)
        return tensor

    def name(self, tensor: Tensor, name: str) -> None:
        self._unnamed.remove(tensor.id)
        self._taken.add(name)
        self.variables[tensor.id] = replace(self.variables[tensor.id], name=name)

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        tensor = self.add(Variable("", np.asarray(value, dtype)))
        if self._pivot is not None and not self.is_legacy:
            self._gated.setdefault(self._pivot.id, []).append(tensor.id)
        return tensor

    def op(self, name: str, inputs: Sequence[Tensor], dtype: DType | None = None, **arguments: Any) -> Tensor:
        """An op with one output, by default of its first input's type."""
        return self.node(name, inputs, [inputs[0].dtype if dtype is None else dtype], Arguments(**arguments))[0]

    def node(
        self,
        name: str,
        inputs: Sequence[Tensor],
        dtypes: Sequence[DType | None],
        arguments: Arguments | None = None,
        id: int | None = None,
        **properties: str | bool,
    ) -> list[Tensor]:
        if name in GIVE_BOOLEANS and dtypes[0] not in (None, BOOL) and not self.is_legacy:
            return [self.cast(self.node(name, inputs, [BOOL], arguments)[0], dtypes[0])]
        numbers = tuple(0 if dtype is None else number_of(dtype) for dtype in dtypes)
        arguments, scalar = (arguments or Arguments())._replace(types=numbers), None
        if name in REDUCTIONS:
            axes = arguments.dimensions or (() if len(inputs) > 1 else arguments.integers or (ALL_AXES,))
            arguments = Arguments(booleans=(keeps_axes(arguments), not self.is_legacy), dimensions=axes, types=numbers)
        elif name in WITH_SCALAR_SETTING and not self.is_legacy:
            scalar = np.array(arguments.real(0, {"lrelu": 0.01, "elu": 1}.get(name, 0)), dtypes[0])
        elif name == "reshape" and self.is_legacy and -arguments.integer(0) in (ord("c"), ord("f")):
            arguments = with_order_negated(arguments)
        if name not in ENTRIES and name not in _numbers(self.is_legacy):
            raise UnsupportedError(name)
        if self.is_legacy and (name in _NEED_INTEGERS or any(arguments.booleans)):
            raise UnsupportedError(f"{name}, with these types and arguments, in the legacy layout")
        family, number = _numbers(self.is_legacy).get(name) or (CUSTOM[self.is_legacy], name_hash(name))
        id, sources = id or next(self._ids), tuple(tensor.id for tensor in inputs)
        node = FlatNode(id, "", family, number, JAVA_NAMES.get(name, name), sources, arguments, scalar=scalar)
        self.nodes.append(replace(node, properties=tuple(properties.items())))
        return [self.add(Variable("", kind="computed", dtype=dtype), (id, n)) for n, dtype in enumerate(dtypes)]

    def cast(self, x: Tensor, dtype: DType | None) -> Tensor:
        return x if dtype is None or x.dtype == dtype else self.op("cast", [x], dtype, integers=(number_of(dtype),))

    def _switch(self, value: Tensor, predicate: Tensor) -> list[Tensor]:
        """The value if the predicate is false, and if it is true."""
        return self.node("switch", [value, predicate], [value.dtype] * 2)

    @contextmanager
    def _only_while(self, live: Tensor) -> Iterator[None]:
        outer, self._pivot = self._pivot, self.op("identity", [live])
        try:
            yield
        finally:
            self._pivot = outer

    def branch(
        self, predicate: Tensor, given: Sequence[Tensor], build: Callable[[bool, Sequence[Tensor]], Sequence[Tensor]]
    ) -> list[Tensor]:
        switches = [self._switch(value, predicate) for value in (predicate, *given)]
        sides = []
        for side in (False, True):
            with self._only_while(switches[0][side]):
                results = build(side, [outputs[side] for outputs in switches[1:]])
            # Not every stored value can be made to wait, so a switch keeps each result to its side.
            sides.append([self._switch(value, predicate)[side] for value in results])
        return [self.op("merge", pair) for pair in zip(*sides, strict=True)]

    def loop(
        self,
        firsts: Sequence[Tensor],
        unchanging: Sequence[Tensor],
        test: Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor],
        body: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    ) -> list[Tensor]:
        """`test` and `body` take the carried values and the unchanging ones. Returns the last carried values."""
        frame, ends = next(self._ids), [next(self._ids) for _ in firsts]

        def enter(value: Tensor, is_constant: bool) -> Tensor:
            about: dict[str, Any] = {"frameName": f"loop_{frame}", "isConstant": is_constant}
            return self.node("enter", [value], [value.dtype], Arguments((frame,)), **about)[0]

        given = [enter(value, True) for value in unchanging]
        pairs = zip(firsts, ends, strict=True)
        merged = [self.op("merge", [enter(first, False), Tensor((end, 0), first.dtype)]) for first, end in pairs]
        predicate = self.op("loop_cond", [test(merged, given)])
        switches = [self._switch(value, predicate) for value in merged]
        with self._only_while(switches[0][True]):
            nexts = body([outputs[True] for outputs in switches], given)
        for value, end in zip(nexts, ends, strict=True):
            # A value that does not depend on the trip would otherwise stay live after the last.
            self.node("next_iteration", [self._switch(value, predicate)[True]], [value.dtype], id=end)
        return [self.op("exit", [outputs[False]]) for outputs in switches]

    def finish(self, outputs: Sequence[Tensor], about: dict[str, Any]) -> FlatGraph:
        op_names = {node.id: node.op_name for node in self.nodes}
        for id in sorted(self._unnamed):
            stem = f"{op_names.get(id[0], 'constant')}_{id[0]}{f':{id[1]}' if id[1] else ''}"
            while stem in self._taken:
                stem += "_"
            self.name(Tensor(id, None), stem)
        names = {id: variable.name for id, variable in self.variables.items()}
        for pivot, constants in self._gated.items():
            self.variables[pivot] = replace(
                self.variables[pivot], waiting_variables=tuple(map(names.__getitem__, constants))
            )
            for id in constants:
                self.variables[id] = replace(self.variables[id], control_dependencies=(names[pivot],))
        nodes = []
        for node in self.nodes:
            output_names = tuple(names[node.id, index] for index in range(len(node.arguments.types)))
            nodes.append(replace(node, name=output_names[0], output_names=output_names))
        return FlatGraph(
            list(self.variables.values()),
            nodes,
            [tensor.id for tensor in outputs],
            [variable.name for variable in self.variables.values() if variable.kind == "placeholder"],
            [name for name in about.get("loss_variables", ()) if name in self._taken],
            about.get("training_config", ""),
            self.is_legacy,
        )
