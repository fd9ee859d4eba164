import numpy as np
import pytest
from support.training import random_graphs

from ferrule import nn, train
from ferrule.errors import FeedError


def assert_joins(batch, graphs):
    assert batch.sizes.tolist() == [len(graph.vertices) for graph in graphs]
    for number, graph in enumerate(graphs):
        start, own = batch.sizes[:number].sum(), batch.owners[batch.targets] == number
        np.testing.assert_array_equal(batch.vertices[batch.owners == number], graph.vertices)
        np.testing.assert_array_equal(batch.sources[own] - start, graph.sources)
        np.testing.assert_array_equal(batch.targets[own] - start, graph.targets)
        np.testing.assert_array_equal(batch.edge_features[own], graph.edge_features)


@pytest.mark.parametrize("rank", range(1, 8))
def test_an_array_gives_a_view_or_a_copy(rank):
    array = np.arange(5 * 2 ** (rank - 1)).reshape(5, *[2] * (rank - 1))
    for copy in (False, True):
        taken = train.take(array, 1, 4, copy=copy)
        np.testing.assert_array_equal(taken, array[1:4])
        assert np.shares_memory(taken, array) != copy


def test_a_mapped_array_stays_mapped_and_trains(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(20.0).reshape(10, 2) / 20)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert isinstance(train.take(mapped, 2, 4), np.memmap)
    assert type(train.take(mapped, 2, 4, copy=True)) is np.ndarray
    settings = {"loss": train.mse, "optimizer": train.SGD(0.1), "batch_size": 4, "device": "reference"}
    assert train.fit(nn.Dense(2), mapped, mapped, **settings) == train.fit(
        nn.Dense(2), *[np.array(mapped)] * 2, **settings
    )


def test_a_mix_keeps_its_structure():
    graphs, ragged = random_graphs(6), [np.ones((n, n + 1)) for n in range(6)]
    grid = [[graph, other] for graph, other in zip(graphs, graphs[::-1], strict=True)]
    taken = train.take({"pair": (graphs, list(range(6))), "ragged": ragged, "grid": grid}, 2, 5)
    assert_joins(taken["pair"][0], graphs[2:5])
    assert taken["pair"][1].tolist() == [2, 3, 4]
    assert [id(array) for array in taken["ragged"]] == [id(array) for array in ragged[2:5]]
    assert_joins(taken["grid"][1], graphs[::-1][2:5])
    assert_joins(train.take(np.array(grid, object), 2, 5)[0], graphs[2:5])
    assert_joins(train.take(taken["grid"][0], 1, 3), graphs[3:5])
    assert len(train.take(graphs, 6, 6)) == 0


@pytest.mark.parametrize("shuffle", [False, True, "batches"])
@pytest.mark.parametrize("seed", range(3))
def test_a_pass_gives_each_sample_once_and_keeps_the_short_batch(shuffle, seed):
    graphs = random_graphs(23, seed)
    found = list(train.batches((graphs, np.arange(23)), 4, shuffle=shuffle, seed=seed))
    assert [len(numbers) for _, numbers in found] == [4] * 5 + [3]
    order = np.concatenate([numbers for _, numbers in found]).tolist()
    assert sorted(order) == list(range(23)) and (order != sorted(order)) == bool(shuffle)
    for batch, numbers in found:
        assert_joins(batch, [graphs[number] for number in numbers])


def test_the_order_depends_on_seed_and_epoch_alone():
    def order(**settings):
        return tuple(next(train.batches(np.arange(50), 50, shuffle=True, **settings)))

    assert order(seed=1, epoch=2) == order(seed=1, epoch=2)
    assert len({order(seed=1, epoch=2), order(seed=2, epoch=1), order(seed=1, epoch=1)}) == 3


def test_edges_are_mirrored_and_loops_added_once():
    graph = nn.GraphData([0, 0, 0], [(0, 1), (1, 1)], [5, 7], self_loops=True)
    edges = set(zip(graph.sources, graph.targets, graph.edge_features[:, 0], strict=True))
    assert len(graph.sources) == 5 and edges == {(0, 1, 5), (1, 0, 5), (1, 1, 7), (0, 0, 0), (2, 2, 0)}
    assert len(nn.GraphData([0, 0], [(0, 1)], directed=True).sources) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train.take(np.ones(4), 2, 5), "not within the 4"),
        (lambda: train.take(np.ones(4), -1, 2), "not within the 4"),
        (lambda: train.take(np.ones(4), 3, 2), "not within the 4"),
        (lambda: train.take((np.ones(4), {"a": np.ones(5)}), 0, 1), "data.0 has 4, data.1.a has 5"),
        (lambda: train.take(3.0, 0, 1), "has no samples"),
        (lambda: train.take(tuple(random_graphs(2)), 0, 1), "in a list"),
        (lambda: train.take([random_graphs(2), random_graphs(1)], 0, 1), "not a row of 2"),
        (lambda: train.take([*random_graphs(1), nn.GraphData([1.0])], 0, 2), "1 vertex features"),
        (lambda: train.take([*random_graphs(1), np.ones(2)], 0, 2), "the others are graphs"),
        (lambda: nn.GraphData(np.ones((3, 2)), [(0, 1), (1, 3)]), r"edge 1 joins the vertices \[1, 3\]"),
        (lambda: nn.GraphData(np.ones((3, 2)), [(-1, 1)]), "edge 0 joins"),
        (lambda: nn.GraphData(np.ones((3, 2)), np.zeros((2, 3), int)), "transpose"),
        (lambda: nn.GraphData(np.ones((3, 2)), [(0, 1)], np.ones((2, 1))), "1 edges but 2 rows"),
        (lambda: train.batches(np.ones(3), 0), "batch_size=0"),
        (lambda: train.batches([], 1), "no samples"),
    ],
)
def test_bad_data_is_refused(call, message):
    with pytest.raises(FeedError, match=message):
        call()
