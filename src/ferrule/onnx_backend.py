"""The standard `onnx.backend` interface. Like ONNX Runtime's, this module itself can stand for the backend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from ferrule import api
from ferrule.compiler.options import Options
from ferrule.errors import FeedError, FerruleError, UnsupportedError
from ferrule.formats.onnx import load_onnx
from ferrule.ir import Graph

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A prepared model. `program` is the `ferrule.Program` behind it."""

    def __init__(self, graph: Graph, device: str, **options: Any) -> None:
        self.program = api.compile(graph, device, **options)
        self._inputs = [name for name, _, _ in graph.metadata["onnx"]["inputs"]]
        self._outputs = list(options.get("outputs") or graph.output_names)
        self._results: Any = base.namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, a list in the model's order, or the only input. Results index either way."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) > len(self._inputs):
                raise FeedError(f"{len(values)} values were given, but the model's inputs are {self._inputs}")
            inputs = dict(zip(self._inputs, values, strict=False))
        results = self.program.run(inputs)
        return self._results(*(results[name] for name in self._outputs))


class Backend(base.Backend):
    """The devices are `ferrule.compile`'s, in either case. So are `threads`, `precision`, `outputs` and `shapes`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            Options(device.lower().removesuffix(":0")).open_device()
        except FerruleError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            load_onnx(model)
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        # ONNX's test runner passes its own settings, such as tolerances, among these.
        options = {name: kwargs[name] for name in ("threads", "precision", "outputs", "shapes") if name in kwargs}
        return BackendRep(load_onnx(model), device.lower().removesuffix(":0"), **options)

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """The node is of the newest opset, unless `opset_version` says otherwise."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise FeedError(f"{len(inputs)} values were given, but the node's inputs are {names}")
            inputs = dict(zip(names, inputs, strict=True))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [_described(name, value) for name, value in inputs.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        newest = {"": defs.onnx_opset_version(), "ai.onnx.ml": defs.onnx_ml_opset_version()}.get(node.domain, 1)
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(inputs)


def _described(name: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return helper.make_empty_tensor_value_info(name)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
