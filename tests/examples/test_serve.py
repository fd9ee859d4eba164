"""The HTTP service among the examples, as a client sees it."""

import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest
from support.models import model_bytes
from support.paths import TESTS
from support.processes import start_python

NEGATING = """g (int64 trips, float[n] x) => (float[n] y) <bool yes = {1}> {
    y = Loop <body = b (int64 i, bool go, float[n] h) => (bool more, float[n] next) {
        more = Identity(go) next = Neg(h) }> (trips, yes, x) }"""


@pytest.fixture
def ask(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model_bytes(NEGATING))
    arguments = TESTS.parent / "examples" / "serve.py", path, "--port", 0, "--deadline", 2
    with start_python(*arguments, FERRULE_CACHE_DIR=tmp_path / "cache") as server:
        address = server.stdout.readline().strip().removeprefix("http://")

        def ask(path, body=None):
            connection = HTTPConnection(address, timeout=60)
            connection.request("GET" if body is None else "POST", path, body)
            with connection.getresponse() as reply:
                return reply.status, json.load(reply)

        try:
            yield ask
        finally:
            server.kill()


def test_requests_of_any_size_bad_ones_and_a_deadline(ask):
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda n: ask("/run", json.dumps({"trips": n, "x": [1.5] * n})), range(1, 21))
        assert list(replies) == [(200, {"y": [1.5 * (-1) ** n] * n}) for n in range(1, 21)]
    status, reply = ask("/run", '{"trips": 1, "z": [1]}')
    assert status == 400 and "no input named 'z'" in reply["error"]
    assert [ask("/run", body)[0] for body in ("{", "[1]", json.dumps({"trips": 1 << 60, "x": [1]}))] == [400, 400, 504]
    _, counts = ask("/statistics")
    assert (counts["runs"], counts["compilations"]) == (21, 1)
