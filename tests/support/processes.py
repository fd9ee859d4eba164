"""Python in a process of its own."""

import os
import signal
import subprocess
import sys

from support.paths import TESTS


def start_python(*arguments, **environment):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = (
        os.environ
        | {"PYTHONPATH": path, "PYTHONFAULTHANDLER": "1"}
        | {key: str(value) for key, value in environment.items()}
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, start_new_session=True, **pipes)


def finish(process, status=0):
    """What the process wrote to stdout and stderr, once it has ended with `status`."""
    try:
        output, errors = process.communicate(timeout=300)
    except subprocess.TimeoutExpired:
        # Its forked children too, which hold the pipes open. On this signal each prints where its threads stand.
        os.killpg(process.pid, signal.SIGABRT)
        raise AssertionError(f"the process hung: {process.communicate()}") from None
    assert process.returncode == status, f"exit status {process.returncode}\n{output}\n{errors}"
    return output, errors


def python(*arguments, status=0, **environment):
    return finish(start_python(*arguments, **environment), status)
