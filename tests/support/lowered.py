"""Views, formulas and steps worked out in NumPy from their definitions, so that lowering is tested with no device."""

from dataclasses import dataclass

import numpy as np

import ferrule
from ferrule import ops
from ferrule.ir.constraints import Constraints, Symbols
from ferrule.lower.control import Region
from ferrule.lower.formula import Apply, BoundsCheck, EpilogueInput, Formula, Literal, Load
from ferrule.lower.regions import lower
from ferrule.lower.steps import Kernel, Pointwise, Store
from ferrule.lower.views import Address, Buffer, View, dense_view, temporary


def offsets(shape, strides):
    steps = (index * stride for index, stride in zip(np.indices(shape), strides, strict=True))
    return sum(steps, np.zeros(shape, np.int64))


class Memory(dict):
    """A flat array for each buffer. Those that nothing has written hold NaN, or -99."""

    def __missing__(self, buffer):
        unwritten = np.full(buffer.count, np.nan if buffer.dtype.kind == "f" else -99).astype(buffer.dtype)
        return self.setdefault(buffer, unwritten if buffer.array is None else buffer.array.ravel("K"))

    def holding(self, array):
        """A row-major view of a new input buffer with these elements."""
        self[buffer := Buffer(array.dtype, array.size, "input")] = array.flatten()
        return dense_view(buffer, array.shape)

    def at(self, address, places):
        places = address.offset + places
        assert (places >= 0).all(), "an access before the start of a buffer"
        return self[address.buffer], places

    def read(self, view):
        data, places = self.at(view.address, offsets(view.shape, view.strides))
        return data[places]

    def write(self, view, values):
        data, places = self.at(view.address, offsets(view.shape, view.strides))
        assert np.unique(places).size == places.size, "an element is written twice"
        data[places] = values

    def evaluate(self, formula, computed=None):
        """`computed` is the kernel's own result, for an epilogue."""
        values = []
        for term in formula.terms:
            value = self._term(term, formula.shape, values, computed)
            values.append(np.broadcast_to(value, formula.shape).astype(term.dtype))
        return values[-1]

    def _term(self, term, shape, values, computed):
        match term:
            case Load():
                places = offsets(shape, term.strides) + sum(values[n] * stride for n, stride in term.indexed)
                if not isinstance(term.source, Address):
                    return term.source + places
                data, places = self.at(term.source, places)
                return data[places]
            case Literal():
                return term.value
            case Apply(function="cast"):
                return values[term.operands[0]]
            case Apply():
                return getattr(np, term.function)(*(values[n] for n in term.operands))
            case BoundsCheck():
                return np.arange(term.extent)[values[term.operand]]
            case EpilogueInput():
                assert computed.shape == shape
                return computed
        raise AssertionError(f"{term} is no term")

    def run(self, steps):
        for step in steps:
            kernel = step.action
            computed = None if isinstance(kernel, Pointwise) else self.read(kernel.left) @ self.read(kernel.right)
            self.write(kernel.store.view, self.evaluate(kernel.store.epilogue, computed))


@dataclass(frozen=True)
class MatMul(Kernel):
    """The one kernel of the smallest device that has epilogues."""

    label = "MatMul"

    left: View
    right: View


def lower_matmul(lowering, node):
    left, right = (lowering.view(lowering.formulas[source]) for source in node.sources)
    result = temporary(node.output().dtype, node.output().shape)
    lowering.emit(MatMul(Store.plain(result), left, right))
    return Formula.of(result)


def lowered(build, *arrays):
    """The steps for a function of graph values, once they have given what the reference interpreter gives."""
    feeds = {f"x{number}": array for number, array in enumerate(arrays)}
    inputs = [ferrule.parameter(name, array.dtype, array.shape) for name, array in feeds.items()]
    results = built if isinstance(built := build(*inputs), tuple) else (built,)
    graph = ferrule.Graph(inputs, {f"y{number}": value for number, value in enumerate(results)})
    wanted = ferrule.compile(graph, "reference").run(feeds).values()
    plan = lower(Region(graph, len(results), Constraints(Symbols())), {ops.MatMul: lower_matmul}, None)
    memory = Memory({x.address.buffer: array.flatten() for x, array in zip(plan.inputs, arrays, strict=True)})
    memory.run(steps := [step for step in plan.steps if isinstance(step.action, Kernel)])
    for register, array in zip(plan.outputs, wanted, strict=True):
        view = dense_view(register.address.buffer, register.type.shape)
        np.testing.assert_allclose(memory.read(view), array, rtol=1e-9, atol=1e-12, strict=True)
    return steps
