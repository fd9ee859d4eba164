"""A process that runs one job at a time, so that a kernel which crashes or hangs takes nothing else with it."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

# Starting imports Python's modules, which a short limit on jobs should not cut off.
START_SECONDS = 120
# A process that is stuck in a driver may outlive its killing.
END_SECONDS = 10
LOG_BYTES = 3000


class Failure(Exception):
    """`verdict` is "failed" for an exception, "crashed" or "hung"."""

    def __init__(self, verdict: str, detail: str) -> None:
        super().__init__(detail)
        self.verdict = verdict


class Worker:
    """Any failure ends the process, since it may have spoilt the driver's context. The next job starts another."""

    def __init__(self, log: Path, environment: Mapping[str, str]) -> None:
        self.log, self.environment = log, dict(environment)
        self.process: Any = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, job: Callable[[], Any], seconds: float) -> Any:
        """`job` and its result must pickle."""
        try:
            if self.process is None:
                self._start()
            self.log.write_bytes(b"")
            self.pipe.send(job)
            return self._answer(seconds)
        except (EOFError, ConnectionError):
            self.process.join(END_SECONDS)
            raise self._failure("crashed", f"the process ended with {_ending(self.process.exitcode)}") from None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.log.write_bytes(b"")
        self.pipe, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=_serve, args=(theirs, self.log, self.environment))
            process.start()
        self.process = process
        self._answer(START_SECONDS)

    def _answer(self, seconds: float) -> Any:
        if not self.pipe.poll(seconds):
            self.process.terminate()  # It says where it is stuck.
            self.process.join(1)
            raise self._failure("hung", f"there was no answer in {seconds:g} s")
        has_result, result = self.pipe.recv()
        if not has_result:
            raise self._failure("failed", result)
        return result

    def _failure(self, verdict: str, what: str) -> Failure:
        self.stop()
        said = self.log.read_bytes()
        if len(said) > LOG_BYTES:
            said = said[: LOG_BYTES // 2] + b"\n...\n" + said[-LOG_BYTES // 2 :]
        return Failure(verdict, f"{what}\n{said.decode(errors='replace')}".strip())

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join(END_SECONDS)
            self.pipe.close()
            self.process = None


def _ending(code: int | None) -> str:
    with suppress(ValueError):
        return signal.Signals(-(code or 0)).name
    return f"the status {code}"


def _serve(pipe: Any, log: Path, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and ends this process.
    # Drivers write to the descriptors themselves.
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(file, descriptor)
    faulthandler.enable(file, all_threads=False)
    if hasattr(faulthandler, "register"):
        faulthandler.register(signal.SIGTERM, file, all_threads=False, chain=True)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    pipe.send((True, None))
    with suppress(EOFError, ConnectionError):  # The parent has gone.
        while True:
            pipe.send(_attempt(pipe.recv()))


def _end_with_parent() -> None:
    """Else a hung kernel would keep the card after the command was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _attempt(job: Callable[[], Any]) -> tuple[bool, Any]:
    try:
        return True, job()
    except Exception as error:
        return False, f"{type(error).__name__}: {error}\n{traceback.format_exc(-8)}"
