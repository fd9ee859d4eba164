"""A plan as text, and the check that it is well formed."""

from __future__ import annotations

import dataclasses
from typing import Any

from ferrule.ir.sizes import Symbol, symbols_in
from ferrule.lower import markers
from ferrule.lower.formula import Load
from ferrule.lower.steps import Kernel, Plan, Step, symbols_of
from ferrule.lower.views import Address, Buffer

# Each marker that goes on with or closes a bracket, and the one that must be open.
_FOLLOWS = {
    markers.Else: markers.If,
    markers.EndIf: markers.Else,
    markers.Trip: markers.Repeat,
    markers.Next: markers.Trip,
}
_OPENING = (markers.If, markers.Else, markers.Repeat, markers.Trip)


def plan_text(plan: Plan) -> str:
    """Kernels are numbered as in profiles. A buffer's name starts with the first letter of its kind."""
    names: dict[Buffer, str] = {}

    def shown(value: Any) -> str:
        if isinstance(value, Buffer):
            return names.setdefault(value, f"{value.kind[0]}{len(names)}")
        if isinstance(value, Address):
            return shown(value.buffer) + ("" if value.offset == 0 else f"+{value.offset}")
        if isinstance(value, markers.Register):
            return f"{shown(value.address) if value.address else 'object'}: {value.type}"
        return f"({', '.join(map(shown, value))})" if isinstance(value, tuple | list) else str(value)

    lines, depth, number = [f"plan {shown(plan.inputs)}"], 1, 0
    for step in plan.steps:
        action = step.action
        depth -= type(action) in _FOLLOWS
        if isinstance(action, Kernel):
            view = action.store.view
            others = [buffer for buffer in dict.fromkeys(reversed(step.buffers)) if buffer is not view.address.buffer]
            text = f"{number}: {shown(view.address)}{list(view.shape)} = {action.description}{shown(others)}"
            texts, number = [text + (f"  # {step.origins[-1]}" if step.origins else "")], number + 1
        elif isinstance(action, markers.Require):
            texts = [
                f"{check.kind} {check.violation} == 0  # {check.message[0]}".rstrip(" #:") for check in action.checks
            ]
        else:
            parts = [getattr(action, field.name) for field in dataclasses.fields(action) if field.repr]
            texts = [type(action).__name__ + shown(parts)]
        lines += ["  " * depth + text for text in texts]
        depth += isinstance(action, _OPENING)
    return "\n".join([*lines, f"  return {shown(plan.outputs)}"])


def verify(plan: Plan) -> None:
    """Raises unless markers nest, symbols have values where they are used, and no buffer is read unfilled."""
    shapes = [size for register in plan.inputs for size in getattr(register.type, "shape", ())]
    brackets: list[tuple[type | None, set[Symbol]]] = [(None, set(symbols_in(shapes)))]
    seen: set[Buffer] = set()

    def fault(step: Step, what: str) -> AssertionError:
        return AssertionError(f"step {plan.steps.index(step)} of a plan, for {step.origins}, {what}")

    for step in plan.steps:
        action = step.action
        own = set(getattr(action, "reveals", ()))
        if unknown := symbols_of(action) - own - brackets[-1][1]:
            raise fault(step, f"uses {unknown}, which has no value there")
        if type(action) in _FOLLOWS:
            if (closed := brackets.pop())[0] is not _FOLLOWS[type(action)]:
                raise fault(step, f"does not follow a {_FOLLOWS[type(action)].__name__}")
            own |= closed[1] if isinstance(action, markers.Trip) else set()
        if isinstance(action, _OPENING):
            brackets.append((type(action), set(brackets[-1][1])))
        brackets[-1][1].update(own)
        if isinstance(action, Kernel) and any(_is_unfilled(load, seen, action) for load in action.store.epilogue.loads):
            raise fault(step, "loads from a buffer that no step has filled")
        seen.update(step.buffers)
    if len(brackets) != 1:
        raise AssertionError(f"a plan's last {brackets[-1][0]} is not closed")


def _is_unfilled(load: Load, seen: set[Buffer], kernel: Kernel) -> bool:
    if not isinstance(load.source, Address) or (buffer := load.source.buffer) in seen:
        return False
    own = [store.view.address.buffer for store in getattr(kernel, "earlier", ())]
    return buffer.kind in ("temporary", "output", "alias") and buffer.count != 0 and buffer not in own
