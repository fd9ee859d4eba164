"""Predict solubility from a molecule's graph and a row of descriptors together, and run the saved ONNX file.

pip install datamol
python examples/mixed_inputs.py
"""

from example_data import solubility

import ferrule
from ferrule import nn, train


class Solubility(nn.Module):
    def __init__(self):
        self.messages = nn.Sequential(nn.Kipf(64), nn.relu, nn.Kipf(64), nn.relu)
        self.head = nn.Dense(1)

    def __call__(self, molecules, descriptors):  # A batch of graphs, and an array with a row for each.
        return self.head(nn.concat([nn.sum_vertices(self.messages(molecules)), descriptors], axis=1))


def main() -> None:
    graphs, table, measured = solubility("train")
    unseen_graphs, unseen_table, truth = solubility("test")
    model = Solubility()
    train.fit(
        model,
        (graphs[:900], table[:900]),
        measured[:900],
        loss=train.mse,
        optimizer=train.Adam(3e-3),
        epochs=200,
        validation=((graphs[900:], table[900:]), measured[900:]),
        early_stopping=train.EarlyStopping(patience=20, restore_best=True),
    )
    error = train.evaluate(model, (unseen_graphs, unseen_table), truth, loss=train.mse)["loss"] ** 0.5
    print(f"held-out error {error:.3f} log units")

    ferrule.save(model.graph(), "solubility.onnx")
    batch = train.take((unseen_graphs, unseen_table), 0, 4)
    predicted = ferrule.compile(ferrule.load("solubility.onnx")).run(model.feeds(batch))["output"]
    print("from the file", predicted.ravel(), "measured", truth[:4])


if __name__ == "__main__":
    main()
