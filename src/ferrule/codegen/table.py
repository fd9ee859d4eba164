"""From a plan to an artifact's table of instructions. A device says how its kernels are started.

Each scope (`slots.py`) begins alike: its checks, then its sizes, then the request for its block of working memory. A
temporary lies in the block of the outermost scope in which its size is known.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.codegen.constants import Constants
from ferrule.codegen.slots import THREADS, Operand, Scope, Slot, Slots
from ferrule.ir import Size, TensorType
from ferrule.ir.constraints import Check
from ferrule.ir.sizes import Expression, as_symbol, ceil_divide, from_atom, if_zero, larger, product, symbols_in
from ferrule.lower import markers
from ferrule.lower.formula import ErrorSite
from ferrule.lower.markers import Register
from ferrule.lower.memory import Event, lifetimes, room_for, stacking
from ferrule.lower.steps import Kernel, Plan, Step
from ferrule.lower.views import Address, Buffer
from ferrule.runtime.abi import INSTRUCTION_WORDS, Frame, Opcode
from ferrule.runtime.artifact import Artifact, Block, HostGraph, Port, StepRecord
from ferrule.runtime.image import Image

Code = list[tuple[Any, ...]]


class TableWriter(ABC):
    """If `is_guarded`, no two buffers share a block, so that a write past the end of one can be seen."""

    def __init__(self, plan: Plan, is_guarded: bool) -> None:
        self.plan, self.is_guarded = plan, is_guarded
        self.slots, self.scopes = Slots(), [Scope(0, None, True)]
        self.root, self.constants = self.scopes[0], Constants(self.slots, self.scopes[0], is_guarded)
        # The table is the kernels' records, then these lists of instructions. A jump names the list that it goes to.
        self.records: list[int] = []
        self.sections: list[Code] = []
        self.events: list[list[Any]] = []
        self.blocks: list[Block] = []
        self.steps: list[StepRecord] = []
        self.graphs: list[HostGraph] = []
        self.ports: dict[Register, Port] = {}
        self.places: dict[Buffer, tuple[Slot, Operand]] = {}
        self.growing: dict[Buffer, int] = {}
        # For each kernel, the slots of its scratch memory and of one thread's share of that.
        self.scratch: dict[Step, tuple[int, int]] = {}
        # The scope in which each step stands, and the one that a marker starts.
        self.scope_of: dict[Step, Scope] = {}
        self.started: dict[Step, Scope] = {}

    # What a device provides

    @abstractmethod
    def kernel(self, step: Step, at: Scope) -> tuple[Any, ...]:
        """Append the step's record, `describe` it, and return the instruction that runs it."""

    @abstractmethod
    def read(self, marker: markers.Read, at: Scope) -> Code:
        """Instructions that give values to the marker's symbols."""

    @abstractmethod
    def attach(self, port: Port) -> Code:
        """Instructions that let kernels reach the array in a register."""

    def scratch_bytes(self, step: Step) -> Size:
        """What a kernel needs for each thread."""
        return 0

    def extra_checks(self, step: Step) -> list[Check]:
        return []

    # What a device uses

    def pointer(self, address: Address, at: Scope) -> tuple[int, int]:
        """The slots of a base and of a byte offset."""
        slots, buffer = self.slots, address.buffer
        base, start = self.constants.place(buffer.array) if buffer.array is not None else self.places[buffer]
        return base.number, slots.number(slots.add(start, slots.value(address.offset * address.dtype.itemsize, at), at))

    def event(self, unless_zero: Operand, *details: Any) -> tuple[Any, ...]:
        self.events.append(list(details))
        return Opcode.YIELD, self.slots.number(unless_zero), len(self.events) - 1

    def describe(self, step: Step, at: Scope, sites: list[ErrorSite], key: str = "") -> None:
        """Call it before the record is appended."""
        kernel = step.action
        assert isinstance(kernel, Kernel)
        shape, slots = kernel.store.view.shape, self.slots
        # A table that is only looked up in is not read through.
        loads = [*kernel.store.epilogue.loads, *getattr(getattr(kernel, "source", None), "loads", ())]
        tables = {load.source.buffer for load in loads if load.indexed and isinstance(load.source, Address)}
        traffic: Operand = 0
        for buffer in dict.fromkeys(step.buffers):
            size = (product(shape) if buffer in tables else buffer.count) * buffer.dtype.itemsize
            traffic = slots.add(traffic, slots.value(size, at), at)
        nodes = [origin for origin in step.origins if not origin.startswith(("Constant", "initializer"))]
        amounts = slots.of(kernel.operations, at), slots.number(traffic)
        checks = [(site.label, site.axis) for site in sites]
        sizes = [slots.of(size, at) for size in shape]
        self.steps.append(StepRecord(len(self.records), kernel.description, nodes, sizes, *amounts, checks, key))

    # The whole

    def artifact(self, scheduler: Image) -> Artifact:
        plan, root = self.plan, self.root
        for register in plan.inputs:
            for symbol in symbols_in(getattr(register.type, "shape", ())):
                self.slots.symbols.setdefault(symbol, self.slots.new(root))
        self.slots.symbols.update(dict.fromkeys(THREADS.symbols, Slot(Frame.THREADS, root)))
        inputs = self._receive(plan.inputs, root, "guarded", "an input")
        last = self._find_scopes()
        made = self._made_by_python(last)
        early = [self._port(register, scope) for register, scope in made.items() if scope is root]
        for step in plan.steps:
            if isinstance(call := step.action, markers.CallHost):
                self._receive(call.results, self.started[step], "required", call.label)
        for step in plan.steps:
            self._check(step)
        for register, scope in made.items():
            if scope is not root:
                port = self._port(register, scope)
                scope.code += [self.event(1, "allocate", port), *self.attach(port)]
        self._lay_out()
        start = [each for port in (*inputs, *early) if port.address for each in self.attach(port)]
        self.sections += [root.code, [(Opcode.END,)], start]
        self._write_steps()
        self.sections.append([(Opcode.END,)])

        table, positions = self._assembled()
        # An array that kernels filled for the caller alone is handed over as it is.
        results = [(self.ports[register].register, register not in made) for register in plan.outputs]
        return Artifact(
            table,
            np.array(self.slots.frame, np.int64),
            positions[id(root.code)],
            positions[id(start)],
            inputs,
            early,
            len(self.ports),
            results,
            self.events,
            self.blocks,
            self.steps,
            self.constants.weights(),
            scheduler,
            graphs=self.graphs,
        )

    def _assembled(self) -> tuple[Any, dict[int, int]]:
        positions, position = {}, len(self.records)
        for section in self.sections:
            positions[id(section)] = position
            position += INSTRUCTION_WORDS * len(section)
        words = self.records[:]
        for instruction in (instruction for section in self.sections for instruction in section):
            if instruction[0] == Opcode.JUMP_IF_ZERO:
                instruction = (*instruction[:2], positions[id(instruction[2])])
            words += (*instruction, 0, 0, 0, 0)[:INSTRUCTION_WORDS]
        return np.array(words, np.int64), positions

    def _find_scopes(self) -> Scope:
        """Returns the one in which the plan ends."""
        scope, brackets = self.root, list[Scope]()
        for step in self.plan.steps:
            self.scope_of[step], marker = scope, step.action
            if isinstance(marker, Kernel):
                continue
            if isinstance(marker, markers.Else | markers.EndIf | markers.Next):
                opened = brackets.pop()
                for inner in self.scopes[opened.number :]:
                    inner.last = min(inner.last, len(self.scopes) - 1)
                scope = opened.parent or self.root
            is_conditional = isinstance(marker, markers.If | markers.Else | markers.Repeat)
            if is_conditional or marker.reveals or isinstance(marker, markers.CallHost | markers.EndIf):
                scope = self.started[step] = Scope(len(self.scopes), scope, is_conditional)
                self.scopes.append(scope)
                brackets += [scope] * is_conditional
                self.slots.symbols.update({symbol: self.slots.new(scope) for symbol in marker.reveals})
        return scope

    # Arrays that Python holds

    def _receive(self, registers: Sequence[Register], scope: Scope, kind: str, label: str) -> list[Port]:
        """Python writes each size of these arrays to a slot. Those that reveal no symbol must be as promised."""
        slots, bound, promises = self.slots, set[Slot](), []
        for register in registers:
            shape = []
            for size in getattr(register.type, "shape", ()):
                symbol = as_symbol(size)
                slot = slots.symbols[symbol] if symbol else None
                if slot is None or slot.scope is not scope or slot in bound:
                    promises.append((slot := slots.new(scope), size))
                bound.add(slot)
                shape.append(slot.number)
            self._port(register, scope, shape)
        for found, size in promises:
            wanted = slots.value(size, scope)
            message = [f"{label} has the size ", found.number, " where the code expects ", slots.number(wanted)]
            violation = slots.apply(Opcode.MULTIPLY_ADD, scope, -1, wanted, found)
            is_computed = isinstance(size, Expression) and as_symbol(size) is None
            scope.code.append(self.event(violation, "check", "required" if is_computed else kind, message))
        return [self.ports[register] for register in registers]

    def _made_by_python(self, last: Scope) -> dict[Register, Scope]:
        """The arrays that kernels fill, each with the scope in which it is allocated."""
        mentions = {buffer: self.scope_of[step] for step in reversed(self.plan.steps) for buffer in step.buffers}
        calls = [step.action for step in self.plan.steps if isinstance(step.action, markers.CallHost)]
        return {
            register: self.slots.home(symbols_in(register.type.shape), mentions.get(register.address.buffer, last))
            for register in (*self.plan.outputs, *(each for call in calls for each in call.arguments))
            if isinstance(register.type, TensorType) and register.address and register.address.buffer.kind == "output"
        }

    def _port(self, register: Register, scope: Scope, shape: list[int] | None = None) -> Port:
        type, address = register.type, 0
        if shape is None:
            shape = [self.slots.of(size, scope) for size in getattr(type, "shape", ())]
        if register.address is not None:
            self.places[register.address.buffer] = (slot := self.slots.new_address(scope)), 0
            address = slot.number
        dtype = type.dtype.name if isinstance(type, TensorType) else None
        return self.ports.setdefault(register, Port(len(self.ports), dtype, shape, address))

    # Checks and memory

    def _check(self, step: Step) -> None:
        slots, assumed_until = self.slots, 0
        for check in step.action.checks if isinstance(step.action, markers.Require) else self.extra_checks(step):
            scope, kind = slots.home(symbols_in([check.violation]), self.scope_of[step]), check.kind
            if kind in ("assumed", "guarded"):
                assumed_until = max(assumed_until, scope.number)
            elif kind == "required" and scope.number < assumed_until:
                kind = "assumed"  # It may be written in the light of an assumption that is checked only later.
            message = [self._shown(part, scope) for part in check.message]
            scope.code.append(self.event(slots.value(check.violation, scope), "check", kind, message))

    def _shown(self, part: str | Size, at: Scope) -> str | int:
        known = self.slots.symbols
        if isinstance(part, Expression) and all(x in known and known[x].scope.encloses(at) for x in part.symbols):
            return self.slots.of(part, at)
        return str(part)

    def _lay_out(self) -> None:
        slots, steps = self.slots, self.plan.steps
        events: dict[Scope, list[Event]] = defaultdict(list)
        homes: dict[Buffer, Scope] = {}
        for starts, buffer, position in lifetimes(steps):
            if starts:
                homes[buffer] = slots.home(symbols_in([buffer.count]), self.scope_of[steps[position]])
            events[homes[buffer]].append((starts, buffer, position))
        users: dict[Scope, dict[Step, Size]] = defaultdict(dict)
        for step in steps:
            if isinstance(step.action, Kernel) and (size := self.scratch_bytes(step)) != 0:
                users[slots.home(symbols_in([size]), self.scope_of[step])][step] = size
        for scope in dict.fromkeys([*events, *users]):
            self._lay_out_block(scope, events[scope], users[scope])

    def _lay_out_block(self, scope: Scope, events: list[Event], users: dict[Step, Size]) -> None:
        """Scratch memory comes first, so that it stays in its core's cache from step to step."""
        slots, address = self.slots, self.slots.new_address(scope)
        bottom: Operand = 0
        if users:
            # Neighbouring cache lines are fetched in pairs, so threads keep two apart.
            shares = [slots.value(ceil_divide(larger(size, 0), 128) * 128, scope) for size in set(users.values())]
            share = slots.greatest(shares, scope)
            bottom = slots.apply(Opcode.MULTIPLY_ADD, scope, share, slots.value(THREADS, scope), 0)
            self.scratch.update(dict.fromkeys(users, (address.number, slots.number(share))))
        ends: dict[Buffer, Operand] = {}
        for buffer, beneath in stacking(events).items():
            if self.is_guarded:
                self.places[buffer] = (own := slots.new_address(scope)), 0
                size = slots.value(larger(buffer.count * buffer.dtype.itemsize, 0), scope)
                scope.code += self._reserve(self._block(own, False), size, scope)
                continue
            offset = slots.greatest([ends[each] for each in beneath], scope) if beneath else bottom
            self.places[buffer] = address, offset
            ends[buffer] = slots.add(offset, slots.value(room_for(buffer), scope), scope)
        need = slots.greatest([bottom, *ends.values()], scope)
        scope.code += self._reserve(self._block(address, False), need, scope)

    def _block(self, address: Slot, is_kept: bool) -> int:
        capacity, need, peak = (self.slots.new(address.scope, first).number for first in (-1, 0, 0))
        self.blocks.append(Block(address.number, capacity, need, peak, is_kept))
        return len(self.blocks) - 1

    def _reserve(self, number: int, need: Operand, at: Scope) -> Code:
        slots, block, lack = self.slots, self.blocks[number], self.slots.new(at)
        return [
            self._copy(block.need, slots.number(need)),
            (Opcode.MAX, block.peak, block.peak, block.need),
            (Opcode.MULTIPLY_ADD, lack.number, slots.number(-1), block.capacity, block.need),
            (Opcode.MAX, lack.number, lack.number, slots.number(0)),
            self.event(lack, "reserve", number),
        ]

    def _copy(self, target: int, source: int) -> tuple[Any, ...]:
        return Opcode.MAX, target, source, source

    # Steps

    def _write_steps(self) -> None:
        slots, never = self.slots, self.slots.number(0)
        for step in self.plan.steps:
            for buffer in step.buffers:
                if buffer.kind == "growing" and buffer not in self.places:
                    self.places[buffer] = (slot := slots.new_address(self.root)), 0
                    self.growing[buffer] = self._block(slot, True)
        # For each open bracket: where to go past it, and for a loop the code ahead of it, its trips and its `Trip`.
        brackets: list[list[Any]] = []
        for step in self.plan.steps:
            at, action, code = self.scope_of[step], step.action, Code()
            self.sections.append(code)
            match action:
                case Kernel():
                    code.append(self.kernel(step, at))
                case markers.Read():
                    code += self.read(action, at)
                case markers.CallHost():
                    code += self._call_host(action)
                case markers.If():
                    brackets.append([Code(), []])
                    code.append((Opcode.JUMP_IF_ZERO, slots.of(action.condition, at), brackets[-1][0]))
                case markers.Assign():
                    code += self._assign(action, at)
                    brackets[-1][1] = [alias.buffer for alias, _ in action.aliases]
                case markers.Else():
                    self.sections.append(brackets[-1][0])
                    brackets[-1][0] = Code()
                    code.append((Opcode.JUMP_IF_ZERO, never, brackets[-1][0]))
                case markers.EndIf():
                    past, aliases = brackets.pop()
                    self.sections.append(past)
                    for buffer in aliases:
                        base, offset = (Slot(slots.number(x), self.started[step]) for x in self.places[buffer])
                        self.places[buffer] = base, offset
                case markers.Repeat():
                    brackets.append([Code(), code, trips := larger(action.trips, 0)])
                    code.append((Opcode.JUMP_IF_ZERO, slots.of(trips, at), brackets[-1][0]))
                case markers.Trip():
                    brackets[-1][1].insert(0, self._copy(slots.symbols[action.number].number, never))
                    brackets[-1].append(step)
                case markers.Grow():
                    need = slots.value(action.count * action.address.dtype.itemsize, at)
                    code += self._reserve(self.growing[action.address.buffer], need, at)
                case markers.Next():
                    past, _, trips, start = brackets.pop()
                    trip, one = slots.symbols[start.action.number].number, slots.number(1)
                    left = slots.of(if_zero(action.again, 0, trips - from_atom(start.action.number) - 1), at)
                    code += [(Opcode.MULTIPLY_ADD, trip, one, one, trip), (Opcode.JUMP_IF_ZERO, left, past)]
                    code.append((Opcode.JUMP_IF_ZERO, never, self.started[start].code))
                    past += [self._copy(slots.symbols[done].number, trip) for done in action.reveals]
                    self.sections.append(past)
            if step in self.started:
                self.sections.append(self.started[step].code)

    def _call_host(self, call: markers.CallHost) -> Code:
        arguments, results = [self.ports[x].register for x in call.arguments], [self.ports[x] for x in call.results]
        self.graphs.append(HostGraph(call.kind, call.label, call.graph))
        event = self.event(1, "host", len(self.graphs) - 1, arguments, results)
        return [event, *(each for port in results if port.address for each in self.attach(port))]

    def _assign(self, marker: markers.Assign, at: Scope) -> Code:
        slots = self.slots
        code = [self._copy(slots.symbols[symbol].number, slots.of(size, at)) for symbol, size in marker.sizes]
        for alias, source in marker.aliases:
            own = self.places.setdefault(alias.buffer, (slots.new(at), slots.new(at)))
            code += [self._copy(slots.number(slot), x) for slot, x in zip(own, self.pointer(source, at), strict=True)]
        return code
