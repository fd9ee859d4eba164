"""A session's profile, as the Trace Event JSON that ONNX Runtime writes."""

from __future__ import annotations

import json
import os
import re
import threading
import time
import weakref
from datetime import datetime, timedelta
from typing import Any

from ferrule.formats.storage import saving
from ferrule.runtime.executable import StepInfo, Trace

# Later ones are dropped, as in ONNX Runtime.
MOST_EVENTS = 1_000_000
# A step has the name of the op that takes its time, which is not one that was fused into it.
_LEADING_OP = re.compile("Attention|Conv|Gemm|MatMul|MoE|LSTM|GRU|RNN|Pool")

# What ran, on which thread, and when it started and ended.
Event = tuple[str | StepInfo, int, float, float]


class Profiler:
    """The file is written by `finish`, or else when the profiler is dropped or the process ends."""

    def __init__(self, prefix: str, provider: str) -> None:
        self.prefix, self.provider = os.fspath(prefix), provider
        self.start_time_ns, self.start = time.time_ns(), time.perf_counter()
        self.events: list[Event] = []
        self.writer = weakref.finalize(self, _write, self.events, self.start, provider, self.prefix, os.getcwd())

    def __reduce__(self) -> tuple[Any, ...]:
        return Profiler, (self.prefix, self.provider)

    def record(self, name: str, start: float, steps: Trace | None = None) -> None:
        """Something that began at `start` and ends now, with the steps that it took."""
        thread, room = threading.get_native_id(), max(MOST_EVENTS - len(self.events), 0)
        spans = [*(steps or ()), (name, start, time.perf_counter())]
        self.events += [(what, thread, begin, end) for what, begin, end in spans[:room]]

    def finish(self) -> str:
        """The name of the file, or "" if it has been written before."""
        return self.writer() or ""


def _write(events: list[Event], origin: float, provider: str, prefix: str, folder: str) -> str:
    now = datetime.now()
    while os.path.exists(os.path.join(folder, name := f"{prefix}_{now:%Y-%m-%d_%H-%M-%S_%f}"[:-3] + ".json")):
        now += timedelta(milliseconds=1)
    lines = []
    for what, thread, start, end in events:
        about = {"cat": "Session", "name": what, "args": {}} if isinstance(what, str) else _node(what, provider)
        # Readers expect whole microseconds.
        begin, finish = (round((moment - origin) * 1e6) for moment in (start, end))
        lines.append(
            json.dumps(about | {"pid": os.getpid(), "tid": thread, "ph": "X", "ts": begin, "dur": finish - begin})
        )
    with saving(os.path.join(folder, name)) as file:
        file.write(("[\n" + ",\n".join(lines) + "\n]\n").encode())
    return name


def _node(step: StepInfo, provider: str) -> dict[str, Any]:
    labels = step.origins or (step.kernel,)
    label = next((label for label in labels if _LEADING_OP.search(label.partition(" ")[0])), labels[0])
    named = re.match(r'\S+ "(.*?)"(?: in |$)', label, re.DOTALL)
    name = named[1] if named else label.replace(" node ", "_")
    about = {"op_name": label.partition(" ")[0], "provider": provider, "kernel": step.kernel, "nodes": step.origins}
    return {"cat": "Node", "name": f"{name}_kernel_time", "args": about | {"shape": step.shape}}
