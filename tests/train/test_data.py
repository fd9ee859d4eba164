"""Data as people have it, and errors that name the sample."""

import pickle

import h5py
import numpy as np
import pandas
import pytest

from ferrule import nn, train
from ferrule.errors import FeedError, IndexRangeError

ROWS = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
LABELS = ROWS[:, :3].argmax(1)
QUIET = {"device": "reference", "progress": False, "batch_size": 8}


def losses(inputs, targets=LABELS, model=None, loss=train.cross_entropy, **options):
    options = QUIET | {"epochs": 2} | options
    return train.fit(model or nn.Dense(3), inputs, targets, loss=loss, optimizer=train.Adam(0.05), **options)["loss"]


def test_lists_of_rows_are_arrays():
    assert losses(list(ROWS)) == losses(ROWS.tolist()) == losses([{"x": row} for row in ROWS]) == losses(ROWS)
    assert losses(ROWS, list(ROWS[:, :3]), loss=train.mse) == losses(ROWS, ROWS[:, :3], loss=train.mse)


def test_a_table_with_bools_and_categories():
    colors = pandas.Categorical(np.array(["red", "blue"])[LABELS % 2], ["red", "green", "blue"])
    frame = pandas.DataFrame({"a": ROWS[:, 0], "b": LABELS == 0, "color": colors, "n": pandas.array(LABELS, "Int64")})
    plain = np.column_stack([ROWS[:, 0], LABELS == 0, LABELS % 2 == 0, 0 * LABELS, LABELS % 2, LABELS])
    model, classes = nn.Dense(3), pandas.Series(np.array(list("xyz"))[LABELS], dtype="category")
    assert losses(frame, classes, model) == losses(plain)
    with pytest.raises(FeedError, match="'color=blue' where the model was trained on 'color=red'"):
        train.predict(model, frame.astype({"color": str}).astype({"color": "category"}))
    with pytest.raises(FeedError, match=r"sample 0 has '(red|blue)' in the column 'color'"):
        losses(frame.astype({"color": str}))
    frame.loc[7, "n"] = pandas.NA
    with pytest.raises(FeedError, match="sample 7 has <NA> in the column 'n'"):
        losses(frame)


def test_an_hdf5_array_is_read_batch_by_batch(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        rows, labels = file.create_dataset("x", data=ROWS), file.create_dataset("y", data=LABELS)
        monkeypatch.setattr(h5py.Dataset, "__array__", lambda *_, **__: pytest.fail("all of it was read"))
        assert losses(rows, labels, checkpoint=tmp_path / "run.ferrule") == losses(ROWS)
        np.testing.assert_array_equal(train.take(rows, 3, 5), ROWS[3:5])


class Loader:
    def __init__(self, form):
        self.form = form

    def __iter__(self):
        return (self.form(x, y) for x, y in train.batches((ROWS, LABELS), 8))


def test_iterables_of_batches():
    expected, pairs, model = losses(ROWS, shuffle=False), Loader(lambda x, y: [x, y]), nn.Dense(3)
    assert losses(pairs, None, model, validation=pairs) == expected
    assert losses(Loader(lambda x, y: {"x": x, "labels": y}), "labels") == expected
    assert losses(list(pairs), None) == expected
    assert losses(lambda: iter(pairs), None) == expected and losses(iter(pairs), None, epochs=1) == expected[:1]
    options = {"loss": train.cross_entropy, "device": "reference"}
    assert train.evaluate(model, pairs, **options) == pytest.approx(train.evaluate(model, ROWS, LABELS, **options))
    np.testing.assert_allclose(*(train.predict(model, x, device="reference") for x in (pairs, ROWS)), atol=1e-6)
    with pytest.raises(FeedError, match="gives its batches once"):
        losses(iter(pairs), None)
    with pytest.raises(FeedError, match="no batches"):
        losses(iter([]), None, epochs=1)


@pytest.mark.parametrize(("value", "device"), [(-1, "cpu"), (3, "reference"), (-100, "reference")])
def test_a_wrong_number_is_named_with_its_sample(value, device):
    wrong = LABELS.copy()
    wrong[13] = value
    with pytest.raises(IndexRangeError, match=f"sample 13 of expected holds {value}, but the model gives 3") as caught:
        losses(ROWS, wrong, device=device)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(IndexRangeError, match=f"sample 13 of x holds {value},"):
        losses(wrong, LABELS, nn.Embedding(3, 3), device=device)


def test_other_faults_name_their_sample():
    rows = ROWS.copy()
    rows[11, 2] = np.nan
    with pytest.raises(train.DivergenceError, match="sample 11 of x holds nan"):
        losses(rows)
    with pytest.raises(FeedError, match=r"sample 1 of .* holds 'n/a'"):
        losses([[1.0, 2.0], [3.0, "n/a"]], [0, 1])
    with pytest.raises(FeedError, match=r"sample 1 of .* has 1 entries"):
        losses([[1.0, 2.0], [3.0]], [0, 1])


def test_a_notebook_gets_a_picture_of_the_plot():
    assert train.History(loss=[2.0, 1.0]).plot()._repr_png_().startswith(b"\x89PNG")
