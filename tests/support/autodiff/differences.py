"""The oracle: central differences of the reference interpreter."""

import numpy as np

import ferrule


def run(graph, feeds, device="reference"):
    return list(ferrule.compile(graph, device=device).run(feeds).values())


def assert_matches_differences(graph, feeds, names=None, step=1e-6, tolerance=1e-6, device="reference"):
    """Check the gradient of the sum of the graph's one output, along a random direction for each input."""
    names = list(feeds) if names is None else names
    program, random = ferrule.compile(graph, device="reference"), np.random.default_rng(0)
    for name, gradient in zip(names, run(ferrule.grad(graph, wrt=names), feeds, device), strict=True):
        x = feeds[name]
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype), name
        direction = random.standard_normal(x.shape)
        points = [np.asarray(x + sign * step * direction).astype(x.dtype) for sign in (1, -1)]
        above, below = (np.sum(*program.run({**feeds, name: point}).values(), dtype=float) for point in points)
        terms = gradient * (points[0].astype(float) - points[1]) / (2 * step)
        assert abs(terms.sum() - (above - below) / (2 * step)) <= tolerance * (1 + np.abs(terms).sum()), name


def assert_close(got, want, tolerance=2e-4):
    for a, b in zip(got, want, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(np.abs(b).max(initial=0), 1e-2))
