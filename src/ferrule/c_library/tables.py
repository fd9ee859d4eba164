"""All that the library's code reads about its model, as tables of numbers. So that code is the same for any model."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.c_library.layout import ELEMENT_TYPES, Event, PortRow, Result, Tensor
from ferrule.c_library.model import CompiledModel, Endpoint, State
from ferrule.c_library.weights_file import WeightsFile

_RESULTS = {"required": Result.BAD_INPUT, "guarded": Result.BAD_INPUT}
_NEEDS_GENERAL = "; the code assumes otherwise, so check the sizes or build the library with --general"


class Tables:
    """Each of `rows` is a list of rows of one length. The results are the outputs, then each state's next value."""

    def __init__(self, model: CompiledModel) -> None:
        self.model, self.artifact, self.weights = model, (artifact := model.artifact), WeightsFile()
        self.texts, self._offsets = bytearray(), dict[str, int]()
        self._messages: list[list[int]] = []
        results = [*model.outputs, *(state.output for state in model.states)]
        self._result_numbers = {each.port.register: number for number, each in enumerate(results)}
        self._early = {port.register for port in artifact.outputs}
        fed = [*model.inputs, *(state.input for state in model.states)]
        self._axes = {slot: (each.name, axis) for each in fed for axis, slot in enumerate(each.port.shape)}
        self.rows: dict[str, list[Any]] = {
            "inputs": list(map(self._port, model.inputs)),
            "results": list(map(self._port, results)),
            "states": list(map(self._state, model.states)),
            "markers": [self._port(state.marker or state.input) for state in model.states],
            "weights": [(slot, self.weights.add(weight.content)) for slot, weight in artifact.weights],
            "functions": [(position, artifact.image.entries[entry]) for position, entry in artifact.functions],
            "blocks": [(block.address, block.capacity, block.need, block.is_kept) for block in artifact.blocks],
            "events": [self._event(*event) for event in artifact.events],
            "messages": self._messages,
            "sites": [
                (step.position, number, self._text(label), axis)
                for step in artifact.steps
                for number, (label, axis) in enumerate(step.sites, 1)
            ],
        }
        self.header = self.weights.header(artifact.image.content, artifact.table.tobytes(), artifact.frame.tobytes())

    def _text(self, text: str) -> int:
        if text not in self._offsets:
            self._offsets[text] = len(self.texts)
            self.texts += text.replace("\0", "\\x00").encode(errors="backslashreplace") + b"\0"
        return self._offsets[text]

    def _port(self, endpoint: Endpoint) -> list[int]:
        name, type, port = endpoint
        row = [0] * PortRow.SIZE
        row[Tensor.NAME], row[Tensor.TYPE] = self._text(name), ELEMENT_TYPES[type.dtype.name]
        row[Tensor.ELEMENT_SIZE], row[Tensor.RANK] = type.dtype.itemsize, type.rank
        row[PortRow.REGISTER], row[PortRow.IS_EARLY] = port.register, port.register in self._early
        for axis, (size, slot) in enumerate(zip(type.shape, port.shape, strict=True)):
            row[Tensor.SHAPE + axis], row[PortRow.SLOTS + axis] = size if isinstance(size, int) else -1, slot
        return row

    def _state(self, state: State) -> list[int]:
        row = self._port(state.input)
        row[PortRow.AXIS], row[PortRow.STORED] = -1 if state.axis is None else state.axis, -1
        row[PortRow.FIRST_SHAPE : PortRow.FIRST_SHAPE + state.input.type.rank] = state.first_shape
        if state.stored is not None:
            row[PortRow.STORED] = self.weights.add(np.frombuffer(state.stored.tobytes(), np.uint8))
        return row

    def _event(self, name: str, *details: Any) -> tuple[int, int, int]:
        """`runtime.executable` handles the same events in Python."""
        event: Any = name, *details
        match event:
            case "reserve", block:
                return Event.RESERVE, block, 0
            case "allocate", port:
                return Event.ALLOCATE, self._result_numbers[port.register], 0
            case "check", "room", [*_, int(slot)]:
                return Event.MAKE_ROOM, slot, 0
            case "check", "guarded", [_, int(slot), *rest] if slot in self._axes:
                input, axis = self._axes[slot]
                subject = f"axis {axis} of {input!r} has the size "
                return Event.FAIL, Result.BAD_INPUT, self._message([subject, slot, *rest])
            case "check", kind, message if kind != "room":
                advice = [_NEEDS_GENERAL] if kind == "assumed" else []
                return Event.FAIL, _RESULTS.get(kind, Result.UNSUPPORTED), self._message([*message, *advice])
        raise AssertionError(f"the library cannot handle the event {name} {details}")

    def _message(self, parts: list[str | int]) -> int:
        start, text = len(self._messages), ""
        for part in [*parts, -1]:
            if isinstance(part, str):
                text += part
            else:
                self._messages.append([self._text(text), part])
                text = ""
        return start
