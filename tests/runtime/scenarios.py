"""`scenarios.py NAME` acts out one thing that happens to a server process, and prints "done" if all went well."""

import gc
import mmap
import multiprocessing
import os
import pickle
import re
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
from support.dense_service import open_session, serve
from support.models import COUNTER, model_bytes

import ferrule
from ferrule import errors, ort


def one_request():
    serve(open_session())


def many_threads():
    """From a cold start and with changing sizes, so that threads also meet while compiling."""
    sys.setswitchinterval(1e-5)
    sessions = [open_session(), open_session(threads=4)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: serve(sessions[seed % 2], seed, 1 + seed * 7 % 150), range(400)))


def _in_forked_child(*requests):
    def work():
        for session, rows in requests:
            serve(session, 5, rows)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0, child.exitcode


def fork():
    used, unused = open_session(), open_session()
    serve(used)
    _in_forked_child((used, 256), (used, 99), (unused, 256))
    serve(used)


def _keep_busy(session, stop):
    for seed in count():
        serve(session if seed % 8 else open_session(), seed, 100 + seed % 100)
        if stop.is_set():
            return


def fork_while_others_run():
    session, stop = open_session(), threading.Event()
    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(_keep_busy, session, stop) for _ in range(3)]
        try:
            for rows in range(250, 260):
                _in_forked_child((session, rows))
        finally:
            stop.set()
    for worker in workers:
        worker.result()


def _private_bytes():
    rows = dict(line.split(":") for line in Path("/proc/self/smaps_rollup").read_text().splitlines()[1:])
    return 1024 * int(rows["Private_Dirty"].split()[0])


def forked_workers_share_weights():
    weights = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    session = ort.InferenceSession(
        model_bytes("g (float[n, 4096] x) => (float[n, 4096] y) { y = MatMul(x, w) }", w=weights)
    )

    def work():
        (y,) = session.run(None, {"x": np.eye(2, 4096, dtype=np.float32)})
        sys.exit(not np.array_equal(y, weights[:2]) or _private_bytes() > weights.nbytes // 2)

    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()
    assert child.exitcode == 0


def callers_divide_the_workers():
    """More callers than workers, with other limits each, must still get their own answers."""
    sessions = [open_session(threads=threads) for threads in (8, 3, 2)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda seed: serve(sessions[seed % 3], seed, 200 + seed % 56), range(600)))


def sent_to_another_process():
    session = open_session()
    serve(session)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(serve, session).result()
        failure = pool.submit(session.run, None, {}).exception()
    assert isinstance(failure, ort.capi.onnxruntime_pybind11_state.InvalidArgument), failure
    assert pickle.loads(pickle.dumps(session)).get_inputs() == session.get_inputs()


def _other_threads():
    """For each thread but this one: its state, and how often it has been given a core."""
    found = {}
    for task in Path("/proc/self/task").iterdir():
        if int(task.name) != threading.get_native_id():
            with suppress(OSError):  # It has just ended.
                status = dict(line.split(":", 1) for line in (task / "status").read_text().splitlines())
                found[task.name] = status["State"].split()[0], status.get("voluntary_ctxt_switches")
    return found


def idle():
    before, session = _other_threads(), open_session()
    serve(session)
    assert _other_threads().keys() > before.keys(), "no worker was started, so this would prove nothing"
    for _ in range(100):
        earlier = _other_threads()
        time.sleep(0.3)
        if earlier == _other_threads() and all(state == "S" for state, _ in earlier.values()):
            return serve(session)
    raise AssertionError(f"the workers never slept: {earlier}")


def one_thread_starts_no_worker():
    before = _other_threads()
    serve(open_session(threads=1))
    deadline = time.monotonic() + 60  # The compiler's threads take a moment to go.
    while _other_threads().keys() != before.keys():
        assert time.monotonic() < deadline, "a thread stayed"
        time.sleep(0.01)


def interrupted_loop():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs inherit "ignore".
    session, x = ort.InferenceSession(model_bytes(COUNTER)), np.ones(2, np.float32)
    session.run(None, {"trips": np.array(2), "x": x})
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        session.run(None, {"trips": np.array(1 << 60), "x": x})
    except KeyboardInterrupt:
        assert session.run(None, {"trips": np.array(3), "x": x})[0].tolist() == [-1, -1]
    else:
        raise AssertionError("the loop ended by itself")


def interrupted_requests():
    """Ctrl-C may land anywhere in a request, compilation included."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda report: None  # Python drops an interrupt that lands in a finaliser, and says so.
    serve(open_session(), rows=1)  # Python's own imports do not survive being interrupted.
    session = open_session()
    for attempt in range(30):
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt * 0.003)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                serve(session, attempt, 50 + attempt)
            time.sleep(0.1)
    with ThreadPoolExecutor(1) as pool:  # Another thread, which a lock left held would stop.
        pool.submit(serve, session).result()


def exit_while_others_run():
    session = open_session()
    serve(session)
    for _ in range(2):
        threading.Thread(target=_keep_busy, args=(session, threading.Event()), daemon=True).start()
    time.sleep(0.3)


def sessions_come_and_go():
    kept = open_session()
    for seed in range(6):
        serve(open_session(), seed)
        gc.collect()
        serve(kept, seed)


def absurd_allocations():
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    filled = "g (int64[2] s) => (float[?,?] y) { y = ConstantOfShape <value = float[1] {1}> (s) }"
    outer = "g (float[n,1] x) => (float[n,n] y) { t = Transpose(x) y = Mul(x, t) }"
    inner = "g (float[n,1] x) => (float[n,n] y) { t = Transpose(x) p = Mul(x, t) y = MatMul(p, p) }"
    shapes = [{"s": np.array([size, size])} for size in (3, 60_000, 1 << 31, 1 << 62)]
    columns = [{"x": np.ones((size, 1), np.float32)} for size in (3, 60_000, 5_000_000)]
    for text, (modest, *absurd), element in ((filled, shapes, 1), (outer, columns, 1), (inner, columns, 3)):
        session = ort.InferenceSession(model_bytes(text))
        for feeds in absurd * 2:  # First as the sizes compiled for, then as sizes that vary.
            try:
                session.run(None, feeds)
            except errors.LimitError:
                assert session.run(None, modest)[0].tolist() == [[element] * 3] * 3
            else:
                raise AssertionError(f"{text} was not refused")


def _start_and_run(number):
    """Each number gives a kernel of its own, with constants."""
    x, ones = ferrule.parameter("x", np.float32, [17 + number]), np.ones(17 + number, np.float32)
    program = ferrule.compile(ferrule.Graph([x], {"y": ferrule.ops.tanh(x * number)}))
    np.testing.assert_allclose(program.run({"x": ones})["y"], np.tanh(ones * number), 1e-5)


def code_far_from_other_code():
    """Address space costs nothing until it is touched."""
    gaps = []
    for number in range(4):
        _start_and_run(number)
        gaps.append(mmap.mmap(-1, 3 << 30, prot=0))


def _places_passed(number, interrupt_at=None):
    """Python looks for signals as a function starts and after one in C returns, so Ctrl-C can land at each."""
    places = {}

    def profile(frame, event, _):
        if event in ("call", "c_return"):
            caller = frame.f_back
            place = (frame.f_code.co_filename, frame.f_lineno, event, caller.f_code.co_filename, caller.f_lineno)
            if place == interrupt_at:
                raise KeyboardInterrupt
            places[place] = None

    with suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        _start_and_run(number)
    sys.setprofile(None)
    return list(places)


def interrupted_start():
    """Every place in code that handles locks or threads, and a sample of the others."""
    sys.unraisablehook = lambda _: None  # An interrupt in a finaliser is printed and dropped.
    _start_and_run(0)
    places = _places_passed(1)
    delicate = [place for place in places if re.search(r"/(thread\w*|forking|futures/\w+|ffi)\.py$", place[0])]
    assert delicate, "no lock was met, so this would prove little"
    for number, place in enumerate(delicate + places[:: len(places) // 60], 2):
        _places_passed(number, place)
        with ThreadPoolExecutor(1) as other:  # A lock that stayed held would stop only another thread.
            other.submit(_start_and_run, number).result()


def compile_after_the_main_thread():
    """A script may start its server on a thread, and return."""

    def server():
        threading.main_thread().join()
        _start_and_run(0)

    threading.Thread(target=server).start()


def exit_while_others_compile():
    def compile_for_good():
        with suppress(RuntimeError):
            for number in count():
                _start_and_run(number)
                started.set()

    started = threading.Event()
    threading.Thread(target=compile_for_good, daemon=True).start()
    started.wait()


def fork_during_a_run_with_state():
    total = ferrule.parameter("total", np.float32, [1])
    program = ferrule.compile(ferrule.Graph([total], {"y": -total, "next": total + 1}), state={"total": "next"})
    program.run({})
    inside, forked = threading.Event(), threading.Event()

    def linger():
        inside.set()
        return not forked.wait()

    thread = threading.Thread(target=program.run, args=({}, linger))
    thread.start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(-int(program.run({})["y"][0])))
    child.start()
    forked.set()
    child.join()
    thread.join()
    assert child.exitcode == 1 and program.run({})["y"] == -2


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
