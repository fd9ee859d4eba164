"""Decision trees as arrays, walked by all samples and trees at once."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ferrule.errors import ModelError
from ferrule.ir import Array
from ferrule.ops.checks import require

# In the order of TreeEnsemble's numbers for them. After these comes membership of a set.
COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
MEMBER = len(COMPARISONS)
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
# How many pairs of a sample and a tree are walked at a time, so that the working arrays stay in the cache.
BATCH = 1 << 16


@dataclass(eq=False)
class Forest:
    """A place is a branch's number, or `~leaf` for a leaf. A vote is a leaf's weight for one target."""

    roots: Array
    # For each branch:
    features: Array
    modes: Array
    thresholds: Array
    missing_is_true: Array
    children: Array  # [branches, 2]: the places for false and for true.
    # For each vote:
    leaves: Array
    targets: Array
    weights: Array
    target_count: int
    aggregate: str = "SUM"
    # Pairs of a branch and a member of its set, as the real and imaginary parts of one number.
    members: Array = field(default_factory=lambda: np.zeros(0, complex))

    def __post_init__(self) -> None:
        count = len(self.children)
        columns = (self.features, self.modes, self.thresholds, self.missing_is_true)
        require(all(column.shape == (count,) for column in columns), "its lists of nodes differ in length")
        require(self.leaves.shape == self.targets.shape == self.weights.shape, "its lists of weights differ in length")
        require(self.aggregate in AGGREGATES, f"{self.aggregate!r} is not one of {', '.join(AGGREGATES)}")
        places = np.concatenate([self.roots, self.children.ravel()])
        require(self.roots.size > 0 and places.max() < count, "a tree leads to a node that it does not have")
        require(bool(np.all((self.targets >= 0) & (self.targets < self.target_count))), "a leaf has an unknown target")
        require(bool(np.all((self.features >= 0) & (self.modes <= MEMBER))), "a node has an unknown feature or mode")
        if sum(map(len, self.levels())) != count:
            raise ModelError("one of its trees has a cycle; export the model again")
        order = np.argsort(self.leaves, kind="stable")
        self.leaves, self.targets, self.weights = self.leaves[order], self.targets[order], self.weights[order]
        self.first_vote = np.searchsorted(self.leaves, np.arange(~places.min() + 2))
        self.used_modes = np.unique(self.modes).tolist()
        self.feature_count = int(self.features.max(initial=-1)) + 1
        self.tracks_missing = bool(self.missing_is_true.any())

    def levels(self) -> list[Array]:
        """The branches, each in a later array than its parents. Those on or below a cycle are left out."""
        parents = np.bincount(self.children[self.children >= 0], minlength=len(self.children))
        levels = [np.flatnonzero(parents == 0)]
        while levels[-1].size:
            below = self.children[levels[-1]]
            level, edges = np.unique(below[below >= 0], return_counts=True)
            parents[level] -= edges
            levels.append(level[parents[level] == 0])
        return levels

    def predict(self, x: Array) -> tuple[Array, Array]:
        """[samples, targets] of scores, and of whether any leaf voted for each."""
        require(x.shape[1] >= self.feature_count, f"it reads {self.feature_count} features, but gets {x.shape[1]}")
        scores, voted = np.zeros((len(x), self.target_count)), np.zeros((len(x), self.target_count), bool)
        step = max(1, BATCH // self.roots.size)
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            self._tally(self._reached(x[rows]), scores[rows].reshape(-1), voted[rows].reshape(-1))
        return scores / self.roots.size if self.aggregate == "AVERAGE" else scores, voted

    def _reached(self, x: Array) -> Array:
        """The leaf for each sample and tree, flattened."""
        places, flat, children = np.tile(self.roots, len(x)), x.ravel(), self.children.ravel()
        walking = np.flatnonzero(places >= 0)
        at, row_starts = places[walking], walking // self.roots.size * x.shape[1]
        while walking.size:
            at = children[2 * at + self._decide(at, flat[row_starts + self.features[at]])]
            if at.min() < 0:
                places[walking] = at
                rest = np.flatnonzero(at >= 0)
                walking, at, row_starts = walking[rest], at[rest], row_starts[rest]
        return ~places

    def _decide(self, at: Array, values: Array) -> Array:
        truth = np.isnan(values) & self.missing_is_true[at] if self.tracks_missing else np.zeros(at.size, bool)
        for mode in self.used_modes:
            if mode == MEMBER:
                with np.errstate(invalid="ignore"):
                    holds = np.isin(at + 1j * values, self.members)
            else:
                holds = COMPARISONS[mode](values, self.thresholds[at])
            truth |= holds if len(self.used_modes) == 1 else holds & (self.modes[at] == mode)
        return truth

    def _tally(self, leaves: Array, scores: Array, voted: Array) -> None:
        first = self.first_vote[leaves]
        counts = self.first_vote[leaves + 1] - first
        walk = np.repeat(np.arange(leaves.size), counts)
        votes = (first + counts - np.cumsum(counts))[walk] + np.arange(walk.size)
        cells, weights = walk // self.roots.size * self.target_count + self.targets[votes], self.weights[votes]
        voted[cells] = True
        if self.aggregate in ("MIN", "MAX"):
            scores[cells] = weights
            (np.minimum if self.aggregate == "MIN" else np.maximum).at(scores, cells, weights)
        else:
            scores[:] = np.bincount(cells, weights, scores.size)
