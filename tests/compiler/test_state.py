"""Outputs that stay in the program."""

import pickle

import numpy as np
import pytest
from support.decoder import LINKS, decoder
from support.kernels import steps_of
from support.models import floats

import ferrule
from ferrule.errors import FeedError, GraphError, IndexRangeError

on_each_device = pytest.mark.parametrize("device", ["cpu", "reference"])


@on_each_device
def test_it_gives_what_feeding_back_by_hand_gives(device, monkeypatch):
    monkeypatch.setenv("FERRULE_GUARD", "1")
    program, by_hand = ferrule.compile(decoder(), device, state=LINKS), ferrule.compile(decoder(), "reference")
    kept, rng = {"past": np.zeros((2, 0, 16), "f"), "total": np.zeros(16, "f")}, np.random.default_rng(0)
    for count in [7, 1, 1, 244, 1, 1, 1, 1, 1, 600, 1, 3, 1]:  # Up to the first capacity, and far past the second.
        tokens = {"tokens": rng.integers(0, 50, count)}
        found, wanted = program.run(tokens), by_hand.run(tokens | kept)
        kept = {name: wanted[output] for name, output in LINKS.items()}
        assert list(found) == ["y"]
        np.testing.assert_allclose(found["y"], wanted["y"], atol=2e-5, rtol=1e-4)
    for name, value in program.state.items():
        np.testing.assert_allclose(value, kept[name], atol=1e-5)


def test_a_token_copies_no_cache_and_compiles_nothing():
    program = ferrule.compile(decoder(), state=LINKS)
    for tokens in [[1] * 200, *[[2]] * 400]:
        program.run({"tokens": tokens})
    assert program.compilations == 1
    assert max(np.prod(work.shape) for work in steps_of(program, {"tokens": [3]})) <= 32


def test_prompts_and_single_tokens_share_one_compilation():
    program, counts = ferrule.compile(decoder(), state=LINKS), []
    for length in (5, 9, 4, 1, 1, 6, 1):
        program.run({"tokens": [1] * length})
        counts.append(program.compilations)
    assert counts == [1] * 7


@on_each_device
def test_saving_restoring_and_resetting(device):
    program = ferrule.compile(decoder(), device, state=LINKS, shapes={"tokens": ["n"]})
    first = program.run({"tokens": [1, 2]})["y"]
    saved, twin = program.state, pickle.loads(pickle.dumps(program))
    with pytest.raises(IndexRangeError):
        program.run({"tokens": [3, 77]})
    second = program.run({"tokens": [3, 4]})["y"]
    for again in (twin.run({"tokens": [3, 4]}), program.run({"tokens": [3, 4], **saved})):
        np.testing.assert_allclose(again["y"], second, atol=1e-6)
    assert (saved["past"].shape, program.state["past"].shape) == ((2, 2, 16), (2, 4, 16))
    program.reset()
    np.testing.assert_allclose(program.run({"tokens": [1, 2]})["y"], first, atol=1e-6)


def test_mistakes_are_named():
    with pytest.raises(FeedError, match="did you mean 'past'"):
        ferrule.compile(decoder(), state={"pasts": "present"})
    with pytest.raises(GraphError, match="cannot feed 'total'"):
        ferrule.compile(decoder(), state={"total": "present"})
    with pytest.raises(FeedError, match="axis 2 has size 5"):
        ferrule.compile(decoder(), state=LINKS).run({"tokens": [1], "past": floats(2, 3, 5)})
