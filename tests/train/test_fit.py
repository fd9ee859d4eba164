import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support.training import pattern, random_graphs

import ferrule
from ferrule import nn, train
from ferrule.errors import FeedError, FerruleError, ModelError

X = pattern((21, 3))
Y = X @ pattern((3, 2), 1)
QUICK = {"loss": train.mse, "device": "reference", "progress": False}


def weights(model):
    return {name: variable.value.tobytes() for name, variable in model.variables().items()}


class Mixed(nn.Module):
    def __init__(self):
        self.messages = nn.Sequential(nn.Kipf(8), nn.relu, nn.Kipf(8), nn.relu)
        self.head = nn.Sequential(nn.BatchNorm(), nn.Dropout(0.1), nn.Dense(1))

    def __call__(self, molecules, descriptors):
        return self.head(nn.concat([nn.sum_vertices(self.messages(molecules)), descriptors], axis=1))


def test_a_mixed_model_learns_and_saves(tmp_path):
    model, inputs = Mixed(), (random_graphs(21), X)
    history = train.fit(model, inputs, Y[:, 0], loss=train.mse, optimizer=train.Adam(0.03), epochs=60, progress=False)
    assert history["loss"][-1] < history["loss"][0] / 5
    ferrule.save(model.graph(), tmp_path / "model.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, model.feeds(train.take(inputs, 3, 9)))
    np.testing.assert_allclose(found, train.predict(model, inputs)[3:9], atol=1e-4)


def test_graphs_of_any_size_share_one_compilation():
    step = train.Step(nn.Sequential(nn.Kipf(4), nn.sum_vertices), train.mse, train.SGD(1e-4))
    for seed, largest in enumerate([9, 2, 300, 40, 3, 17]):
        step(random_graphs(4, seed, largest), np.ones((4, 4)))
    step([nn.GraphData(np.ones((1, 3)), [], np.ones((0, 2)))] * 4, np.ones((4, 4)))
    assert step.compilations == 1


def test_targets_for_each_vertex_and_each_step():
    graphs = random_graphs(7)
    ragged = [graph.vertices for graph in graphs]
    targets = [rows[:, :2] * 2 for rows in ragged]
    for inputs in (graphs, ragged):
        model = nn.Dense(2)
        train.fit(model, inputs, targets, optimizer=train.SGD(0.3), batch_size=3, epochs=2, **QUICK)
        predicted = train.predict(model, inputs, batch_size=4, device="reference")
        error = np.mean((np.concatenate(predicted) - np.concatenate(targets)) ** 2)
        found = train.evaluate(model, inputs, targets, loss=train.mse, batch_size=2, device="reference")
        assert [len(rows) for rows in predicted] == [len(rows) for rows in ragged]
        assert found["loss"] == pytest.approx(error, 1e-4) and error < 0.5
        with pytest.raises(FeedError, match="a target for each row"):
            train.evaluate(model, inputs, targets[::-1], loss=train.mse)


def test_the_losses_of_several_outputs_add_up():
    found = train.evaluate(
        lambda a, b: {"sum": a + b, "unused": a, "product": a * b},
        {"b": X * 2, "a": X},
        {"product": X, "sum": X},
        loss={"sum": train.mse, "product": train.mae},
        metrics=[train.mae],
        device="reference",
    )
    off = np.abs(2 * X * X - X).mean()
    assert found == pytest.approx(
        {"loss": np.mean(4 * X * X) + off, "mae.product": off, "mae.sum": np.abs(2 * X).mean()}
    )


def test_resuming_gives_the_same_bits(tmp_path):
    def halve(step, history):
        step.optimizer.learning_rate /= 2

    def run(epochs, path):
        model, inputs = Mixed(), (random_graphs(21), X)
        settings = {"loss": train.mse, "batch_size": 8, "seed": 3, "callbacks": [halve], "progress": False}
        history = train.fit(
            model, inputs, Y[:, 0], optimizer=train.Adam(0.01), epochs=epochs, checkpoint=path, **settings
        )
        return history, weights(model)

    halfway = run(2, tmp_path / "run.ferrule")
    assert run(2, tmp_path / "run.ferrule") == halfway
    assert run(4, tmp_path / "run.ferrule") == run(4, None) != halfway


def small_step():
    model = nn.Sequential(nn.Dropout(0.3), nn.Dense(2, initializer=pattern((3, 2), 4)))
    return train.Step(model, train.mse, train.Adam(0.1), device="reference")


def test_a_bare_step_goes_back_to_a_checkpoint(tmp_path):
    step, other = small_step(), small_step()
    step(X, Y)
    step.save(tmp_path / "step.ferrule")
    losses = [step(X, Y) for _ in range(3)]
    for one in (step, other):
        one.restore(tmp_path / "step.ferrule")
        assert [one(X, Y) for _ in range(3)] == losses


def test_restore_fills_a_model_that_was_never_called(tmp_path):
    inputs, path = (random_graphs(21), X), tmp_path / "step.ferrule"
    step, fresh = (train.Step(Mixed(), train.mse, train.Adam(0.1), device="reference") for _ in range(2))
    step(inputs, Y[:, 0])
    step.save(path)
    fresh.restore(path)
    np.testing.assert_array_equal(*(train.predict(one.model, inputs, device="reference") for one in (step, fresh)))
    assert step(inputs, Y[:, 0]) == fresh(inputs, Y[:, 0]) and weights(step.model) == weights(fresh.model)


def test_restore_fills_the_variables_that_exist_and_reports_what_it_cannot_fill(tmp_path):
    def restored(model):
        train.Step(model, train.mse, train.SGD(), device="reference").restore(tmp_path / "step.ferrule")
        return model

    step = train.Step(nn.Sequential(nn.Dense(2)), train.mse, train.SGD(), device="reference")
    step(X, Y)
    step.save(tmp_path / "step.ferrule")
    called = nn.Sequential(nn.Dense(2))
    called.graph(X)
    assert weights(restored(called)) == weights(step.model)
    with pytest.raises(ModelError, match=r"holds \(3, 2\)"):
        restored(nn.Sequential(nn.Dense(5))).graph(X)
    with pytest.warns(UserWarning, match="starts untrained"):
        restored(nn.Sequential(nn.Dense(2), nn.Dense(2))).graph(X)
    with pytest.warns(UserWarning, match="not restored before"):
        restored(lambda x: called(x))


@pytest.mark.parametrize("kind", ["arrays", "sequences", "graphs"])
def test_a_checkpoint_knows_its_data(kind, tmp_path, capsys):
    graphs = random_graphs(21)
    ragged = [graph.vertices for graph in graphs]
    inputs, targets = {"arrays": (X, X), "sequences": (ragged, ragged), "graphs": (graphs, ragged)}[kind]
    other = targets.copy()
    other[20] = other[20] + 1
    settings = {"optimizer": train.SGD(), "checkpoint": tmp_path / "run.ferrule", **QUICK, "progress": True}
    history = train.fit(nn.Dense(3), inputs, targets, **settings)
    assert train.fit(nn.Dense(3), inputs, targets, **settings) == history
    assert "nothing is left to train" in capsys.readouterr().err
    with pytest.raises(ModelError, match="finished run on other data"):
        train.fit(nn.Dense(3), inputs, other, **settings)
    with pytest.warns(UserWarning, match="other data"):
        assert train.fit(nn.Dense(3), inputs, other, epochs=2, **settings).epochs == 2


def test_a_checkpoint_of_the_first_version_resumes(tmp_path):
    model, path = nn.Dense(2), shutil.copy(Path(__file__).with_name("checkpoint-1.ferrule"), tmp_path)
    resumed = train.fit(model, X, Y, optimizer=train.Adam(0.1), shuffle=False, epochs=4, checkpoint=path, **QUICK)
    fresh = train.fit(
        nn.Dense(2, initializer="ones"), X, Y, optimizer=train.Adam(0.1), shuffle=False, epochs=4, **QUICK
    )
    assert resumed["loss"] == pytest.approx(fresh["loss"], 1e-5)


def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(tmp_path):
    path = tmp_path / "run.ferrule"
    settings = {"optimizer": train.Adam(), "checkpoint": path, "epochs": 1, **QUICK}
    train.fit(nn.Dense(2), X, Y, **settings)
    whole = path.read_bytes()
    for change in ({"batch_size": 4}, {"seed": 1}, {"optimizer": train.SGD()}):
        with pytest.raises(ModelError):
            train.fit(nn.Dense(2), X, Y, **settings | change)
    with pytest.raises(ModelError, match="holds"):
        train.fit(nn.Dense(1), X, Y[:, 0], **settings)
    assert path.read_bytes() == whole
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ModelError):
        train.fit(nn.Dense(2), X, Y, **settings)


def test_nan_stops_and_spoils_nothing(tmp_path):
    model, targets, seen = nn.Dense(2), Y.copy(), []

    def spoil(step, history):
        targets[5] = np.nan if history.epochs == 2 else 0
        seen.append(weights(model))

    settings = {"loss": train.mse, "optimizer": train.Adam(), "checkpoint": tmp_path / "run.ferrule"}
    with pytest.raises(train.DivergenceError, match="nan at step 3"):
        train.fit(model, X, targets, epochs=5, callbacks=[spoil], **settings)
    assert train.fit(other := nn.Dense(2), X, Y, epochs=2, **settings).epochs == 2
    assert weights(model) == weights(other) == seen[-1]


def test_early_stopping_returns_to_the_best_epoch(tmp_path, capsys):
    model, stopping = nn.Dense(2, initializer="zeros"), train.EarlyStopping(patience=3, restore_best=True)
    settings = {"validation": (X, Y * 0.4), "early_stopping": stopping, "checkpoint": tmp_path / "run.ferrule"}
    history = train.fit(model, X, Y, optimizer=train.SGD(0.2), epochs=50, **settings | QUICK | {"progress": True})
    losses = history["validation_loss"]
    assert 4 < history.epochs == np.argmin(losses) + 4 == capsys.readouterr().err.count("validation_loss")
    assert train.evaluate(model, X, Y * 0.4, loss=train.mse)["loss"] == pytest.approx(min(losses), 1e-4)
    assert train.fit(again := nn.Dense(2), X, Y, optimizer=train.SGD(0.2), epochs=50, **settings | QUICK) == history
    assert weights(again) == weights(model)
    assert [list(line.get_ydata()) for line in history.plot(tmp_path / "a.svg").axes[0].lines] == list(history.values())
    assert "<svg" in (tmp_path / "a.svg").read_text()


def test_a_target_or_a_callback_ends_training():
    settings = {"optimizer": train.SGD(0.5), "epochs": 99, "metrics": [train.score("mae")], **QUICK}
    stopping = train.EarlyStopping("mae_score", target=0.9, patience=None)
    *_, before, last = train.fit(nn.Dense(2), X, Y, early_stopping=stopping, **settings)["mae_score"]
    assert before < 0.9 <= last
    assert train.fit(nn.Dense(2), X, Y, callbacks=[lambda step, _: step.count == 3], **settings).epochs == 3


def test_steps_and_predictors_see_what_others_changed():
    shared, own = nn.Variable(0.0), nn.Variable(0.0)
    ones, mean = np.ones((1, 1)), (lambda y: y)
    first, second = (train.Step(lambda x: x * shared(), mean, train.SGD(rate)) for rate in (1, 10))
    predictor = train.Predictor(lambda x: x * shared())
    assert [first(ones), predictor(ones).item(), second(ones), first(ones), predictor(ones).item()] == [
        0,
        -1,
        -1,
        -11,
        -12,
    ]
    shared.trainable = False
    reader = train.Step(lambda x: x * shared() + own(), mean, train.SGD(0))
    assert [reader(ones), first(ones), reader(ones)] == [-12, -12, -13]


def test_frozen_weights_stay():
    model = nn.Sequential(nn.Dense(3).freeze(), nn.Dense(2))
    model.graph(X)
    before = weights(model.freeze("*.bias"))
    train.fit(model, X, Y, optimizer=train.AdamW(), **QUICK)
    assert [name for name, value in weights(model).items() if value != before[name]] == ["1.weight"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": Y[:20]}, "same number of samples"),
        ({"targets": Y[:, 0]}, "but the targets are"),
        (
            {"targets": np.full(21, 2), "loss": train.cross_entropy, "device": "cpu"},
            "holds 2, but the model gives 2 classes",
        ),
        ({"targets": np.full(21, -1), "loss": train.cross_entropy, "device": "cpu"}, "holds -1, but"),
        ({"targets": (Y, Y)}, "same tuple or dict"),
        ({"loss": "mse"}, "such as train.mse"),
        ({"optimizer": train.Adam}, "such as train.Adam"),
        ({"model": lambda x: x[:, :2]}, "no variable"),
        ({"model": lambda x: nn.Dense(2)(x)}, "made anew"),
        ({"validation": X}, "a pair"),
        ({"validation": ((X, X), Y)}, "one structure"),
        ({"early_stopping": train.EarlyStopping("accuracy")}, "choose from loss"),
        ({"checkpoint": "no such folder/run.ferrule"}, "make it first"),
        ({"device": "abacus"}, "no device"),
    ],
)
def test_mistakes_are_explained(settings, message):
    with pytest.raises(FerruleError, match=message):
        train.fit(**{"model": nn.Dense(2), "inputs": X, "targets": Y, "optimizer": train.SGD(), **QUICK, **settings})
