"""Choosing a token, against the definitions."""

import numpy as np
import pytest
from support.models import floats

from ferrule.errors import RunError
from ferrule.generation.sampling import constrain, largest, sample
from ferrule.generation.settings import Settings


@pytest.mark.parametrize("size", [5, 700, 5000])
@pytest.mark.parametrize("count", [1, 2, 19, 600])
def test_the_largest_scores(size, count):
    scores = floats(size, seed=count)
    scores[-1] = 9  # Beyond the last whole block.
    assert sorted(largest(scores, count)) == sorted(np.argsort(-scores)[:count])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (2, 5, 1), (0.7, 0, 0.8), (2, 9, 0.6), (1, 0, 0)]
)
def test_samples_follow_the_filtered_distribution(temperature, top_k, top_p):
    scores, random = floats(700) * 3, np.random.default_rng(0)
    order = np.argsort(-scores)[: top_k or None]
    shares = np.exp(scores[order].astype(float) / temperature)
    shares /= shares.sum()
    shares[1:][np.cumsum(shares)[:-1] >= top_p] = 0
    wanted = np.bincount(order, shares / shares.sum(), 700)
    settings = Settings(temperature=temperature, top_k=top_k, top_p=top_p)
    found = np.bincount([sample(scores, settings, random) for _ in range(3000)], minlength=700) / 3000
    assert not found[wanted == 0].any()
    np.testing.assert_allclose(found, wanted, atol=0.03)


def test_a_tiny_temperature_is_greedy():
    assert sample(floats(700), Settings(temperature=1e-300), np.random.default_rng(0)) == floats(700).argmax()


@pytest.mark.parametrize("scores", [[1, np.nan, 2], [-np.inf] * 3, [0, np.inf, 0]])
def test_scores_that_choose_nothing_are_an_error(scores):
    with pytest.raises(RunError, match="best score"):
        sample(np.array(scores, "f"), Settings(), None)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"repetition_penalty": 2}, [-4, 2, 3, 8]),
        ({"no_repeat_ngram_size": 2}, [-2, -np.inf, 6, 8]),
        ({"no_repeat_ngram_size": 1}, [-np.inf, -np.inf, -np.inf, 8]),
        ({"eos_token_id": 3, "min_new_tokens": 2}, [-2, 4, 6, -np.inf]),
        ({"eos_token_id": 3, "min_length": 4}, [-2, 4, 6, 8]),
        ({"suppress_tokens": [0, 99], "begin_suppress_tokens": [1]}, [-np.inf, 4, 6, 8]),
        ({"forced_eos_token_id": 2}, [-np.inf, -np.inf, 0, -np.inf]),
    ],
)
def test_penalties_and_bans(settings, wanted):
    scores = np.array([-2, 4, 6, 8], "f")
    constrain(scores, [0, 1, 2, 0], 1, 2, Settings().changed(settings))
    assert scores.tolist() == wanted
