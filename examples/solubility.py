"""Predict how well molecules dissolve in water, by message passing over their bonds.

pip install datamol
python examples/solubility.py
"""

from example_data import solubility

from ferrule import nn, train


def network() -> nn.Module:
    return nn.Sequential(*(nn.Kipf(64, nn.relu, bias=True) for _ in range(3)), nn.sum_vertices, nn.Dense(1))


def main() -> None:
    (molecules, _, measured), (unseen, _, truth) = solubility("train"), solubility("test")
    model, optimizer = network(), train.Adam(train.StepDecay(3e-3, 0.3, epochs=30), clip_norm=1)
    train.fit(model, molecules, measured, loss=train.mse, optimizer=optimizer, epochs=100, progress=False)
    error = train.evaluate(model, unseen, truth, loss=train.mse)["loss"] ** 0.5
    print(f"held-out error {error:.3f} log units, against {truth.std():.3f} for guessing the mean")


if __name__ == "__main__":
    main()
