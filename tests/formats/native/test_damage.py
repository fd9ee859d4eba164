"""Damaged files give a clear error, and an interrupted save leaves the old file."""

import os
import random
import signal

import numpy as np
import pytest
from blake3 import blake3
from support.models import floats
from support.processes import python
from support.sample_graphs import annotated, control_bytes, dense_bytes, run

import ferrule
from ferrule.compiler import model_files
from ferrule.errors import FerruleError, ModelError
from ferrule.formats.safetensors import read_safetensors

# FERRULE_FUZZ=20 tries twenty times as many.
TRIES = 500 * int(os.environ.get("FERRULE_FUZZ") or 1)
GRAPHS = {"annotated": annotated, "control": lambda: ferrule.load(control_bytes())}


def saved(graph, path):
    ferrule.save(graph, path)
    return path.read_bytes()


def changed(content, rng, end=None):
    damaged = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        place = rng.randrange(end or len(content))
        damaged[place] = rng.choice([0, 1, 127, 255, damaged[place] ^ 1 << rng.randrange(8), rng.randrange(256)])
    return damaged


@pytest.mark.parametrize("name", GRAPHS)
def test_every_truncation_and_change_is_noticed(tmp_path, name):
    content, rng = saved(GRAPHS[name](), tmp_path / "a.ferrule"), random.Random(0)
    cut = [content[: rng.randrange(len(content))] for _ in range(2 * TRIES)]
    for damaged in [*cut, content + b"\0", *(bytes(changed(content, rng)) for _ in range(2 * TRIES))]:
        if damaged != content:
            with pytest.raises(FerruleError, match="the buffer"):
                ferrule.load(damaged)


@pytest.mark.parametrize("name", GRAPHS)
def test_changes_behind_a_mended_checksum_give_an_error_or_a_graph(tmp_path, name):
    content, rng = saved(GRAPHS[name](), tmp_path / "a.ferrule"), random.Random(1)
    end, opened = 4 + int.from_bytes(content[:4], "little"), 0
    for _ in range(TRIES):
        damaged = changed(content, rng, end)
        damaged[end : end + 32] = blake3(bytes(damaged[:end])).digest()
        try:
            graph = ferrule.load(bytes(damaged))
        except FerruleError:
            continue
        assert len(graph.copy().nodes()) == len(graph.nodes())
        opened += 1
    assert 0 < opened < TRIES


def test_a_damaged_start_is_explained_by_the_suffix(tmp_path):
    content = saved(annotated(), path := tmp_path / "a.ferrule")
    path.write_bytes(content.replace(b"FRUL", b"FRUM"))
    with pytest.raises(ModelError, match="start is damaged"):
        ferrule.load(path)


def test_damage_to_large_weights_is_noticed_before_they_are_used(tmp_path, monkeypatch):
    content = bytearray(saved(ferrule.load(dense_bytes(600, seed=5)), path := tmp_path / "a.ferrule"))
    content[-1000] ^= 1
    path.write_bytes(content)
    with pytest.raises(ModelError, match="weights do not match"):
        ferrule.load(path)
    monkeypatch.setattr(model_files, "MOST_BYTES_CHECKED_AT_ONCE", 0)
    graph = ferrule.load(path)
    with pytest.raises(ModelError, match="weights do not match"):
        run(graph, {"x": floats(1, 600)}, "cpu")


@pytest.mark.parametrize("is_cut", [False, True])
def test_writing_into_a_file_in_use_changes_no_answer(tmp_path, is_cut):
    original, other = (ferrule.load(dense_bytes(600, seed=seed)) for seed in (6, 7))
    saved(original, path := tmp_path / "a.ferrule")
    lazy, opened = ferrule.load(path), ferrule.load(path)
    opened.nodes()
    programs = [ferrule.compile(graph, device) for graph in (lazy, opened) for device in ("cpu", "reference")]
    path.write_bytes(b"" if is_cut else saved(other, tmp_path / "b.ferrule"))
    for rows in (2, 5):
        feeds = {"x": np.ones((rows, 600), np.float32)}
        wanted = ferrule.compile(original, "reference").run(feeds)["y"]
        for program in (*programs, ferrule.compile(lazy)):
            np.testing.assert_allclose(program.run(feeds)["y"], wanted, atol=1e-3)


def test_damaged_safetensors(tmp_path):
    content, rng = saved(ferrule.load(dense_bytes(2)), path := tmp_path / "a.safetensors"), random.Random(2)
    refused = 0
    for _ in range(TRIES):
        path.write_bytes(changed(content, rng) if rng.random() < 0.8 else content[: rng.randrange(len(content))])
        try:
            assert [array.nbytes for array in read_safetensors(path)[0].values()] == [16]
        except FerruleError:
            refused += 1
    assert refused > TRIES / 2


# The system ends the process, with no chance to clean up, when a file passes a given size.
KILLED_WHILE_SAVING = """
import resource, signal, sys, ferrule
from support.sample_graphs import dense_bytes
from ferrule.formats.onnx import export
graph = ferrule.load(dense_bytes(300, seed=1))
export.MOST_INLINE_BYTES = int(sys.argv[2])
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
sys.dont_write_bytecode = True
ferrule.save(graph, sys.argv[1])
"""


@pytest.mark.skipif(os.name == "nt", reason="it needs a limit on the size of files")
@pytest.mark.parametrize(("name", "inline"), [("a.ferrule", 0), ("a.onnx", 10**9), ("a.onnx", 0)])
def test_a_kill_during_a_save_leaves_the_old_file(tmp_path, monkeypatch, name, inline):
    monkeypatch.setattr("ferrule.formats.onnx.export.MOST_INLINE_BYTES", inline)
    ferrule.save(ferrule.load(dense_bytes(300)), tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    python("-c", KILLED_WHILE_SAVING, tmp_path / name, inline, status=-signal.SIGXFSZ)
    assert [path.stat().st_size for path in tmp_path.glob(".*.partial")] == [200_000]
    assert {path: path.read_bytes() for path in before} == before
