"""One self-contained HTML page that draws a model before and after fusion."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from ferrule.files import atomic_write
from ferrule.formats.variables import stored_array
from ferrule.ir import Graph, Output
from ferrule.ir.graph import bind_symbols
from ferrule.ir.sizes import Size, Symbol
from ferrule.ir.types import type_of
from ferrule.tooling.inspection import Report, is_computed, op_in, regions_of, shown
from ferrule.tooling.layout import place

Box = dict[str, Any]
_UNMEASURED: Report = {"steps": [], "fed": {}, "declined": [], "host_ops": []}


class _ModelBoxes:
    """One for each node of the user's file, which may be several of ours. A region lies above its branch or loop."""

    def __init__(self, graph: Graph, steps: list[Report], sizes: Mapping[Symbol, Size]) -> None:
        self.sizes = sizes
        self.boxes: list[Box] = []
        self.by_label: dict[str, int] = {}
        self.makers: dict[Output, int | None] = {}
        for name, value in graph.inputs.items():
            if stored_array(value) is None:
                self.makers[value] = self._add(name, f'input "{name}"', [], [value], is_end=True)
        self._add_nodes(graph)
        for name, value in graph.outputs.items():
            self._add(name, f'output "{name}"', [value], [value], is_end=True)
        for position, step in enumerate(steps):
            # What a deferred node expands to is labeled "NODE in OUTER NODE".
            labels = [label if label in self.by_label else label.rpartition(" in ")[2] for label in step["nodes"]]
            for label in self.by_label.keys() & labels:
                self.boxes[self.by_label[label]]["steps"].append(position)

    def _add_nodes(self, graph: Graph) -> None:
        for node in filter(is_computed, graph.nodes()):
            read = node.sources[:1] if regions_of(node) else list(node.sources)
            for region in regions_of(node):
                given = zip(reversed(region.inputs.values()), reversed(node.sources), strict=False)
                self.makers |= {parameter: self.makers.get(source) for parameter, source in given}
                self._add_nodes(region)
                read += region.output_values
            label = node.origins[0] if node.origins else f"{node.op.name} (in a region, {node.serial})"
            self.makers |= dict.fromkeys(node.outputs, self._add(op_in(label), label, read, node.outputs))

    def _add(self, title: str, label: str, read: list[Output], made: list[Output], is_end: bool = False) -> int:
        number = self.by_label.setdefault(label, len(self.boxes))
        if number == len(self.boxes):
            self.boxes.append({"title": title, "label": label, "end": is_end, "reads": [], "weights": [], "steps": []})
        box = self.boxes[number]
        box["type"] = ", ".join(shown(value.type, self.sizes) for value in made)
        for value in read:
            if (source := self.makers.get(value)) not in (None, number, *box["reads"]):
                box["reads"].append(source)
            if value.tensor.names and stored_array(value) is not None:
                box["weights"].append(f"{value.tensor.names[0]}  {value.type}")
        return number


def _step_boxes(steps: list[Report]) -> tuple[list[Box], list[tuple[float, int]]]:
    """Parts lie one below another, in the order in which they first run."""
    positions = {step["number"]: position for position, step in enumerate(steps)}
    boxes = [step | {"reads": [positions[n] for n in step["reads"] if n in positions]} for step in steps]
    parts: dict[Any, list[int]] = {}
    for position, step in enumerate(steps):
        parts.setdefault((position,) if step["part"] is None else step["part"], []).append(position)
    places: dict[int, tuple[float, int]] = {}
    top = 0
    for members in parts.values():
        local = {position: number for number, position in enumerate(members)}
        placed = place([[local[source] for source in boxes[position]["reads"]] for position in members])
        places |= {position: (x, top + y) for position, (x, y) in zip(members, placed, strict=True)}
        top += max(y for _, y in placed) + 1
    return boxes, [places[position] for position in range(len(steps))]


def write_page(title: str, graph: Graph, report: Report, feeds: Mapping[str, Any] | None, path: Path) -> None:
    """`graph` is the labeled one that `report` was made from, and `feeds` are those of its run, if it had one."""
    sizes: dict[Symbol, Size] = {}
    for name, value in (feeds or {}).items():
        bind_symbols(graph.inputs[name].type, type_of(value), sizes)
    report = _UNMEASURED | report
    model = _ModelBoxes(graph, report["steps"], sizes).boxes
    steps, step_places = _step_boxes(report["steps"])
    for boxes, places in ((model, place([box["reads"] for box in model])), (steps, step_places)):
        for box, (x, y) in zip(boxes, places, strict=True):
            box.update(x=x, y=y)
    # Names reach the page only as JSON with no "<" in it, and the script only ever sets them as text.
    data = json.dumps(report | {"title": title, "model": model, "steps": steps}).replace("<", "\\u003c")
    template, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = template.replace("{{digest}}", digest).replace("{{script}}", script).replace("{{data}}", data)
    with atomic_write(path) as file:
        file.write(page.encode())
