"""Fine-tune an ONNX classifier of 28x28 images for pictures that are upside down, and save it as ONNX again.

python examples/fashion_mnist.py --epochs 1
python examples/fine_tune.py fashion.onnx tuned.onnx --train "3.*" "4.*"
"""

import argparse

from example_data import FASHION_FOLDER, fashion_mnist

import ferrule
from ferrule import nn, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="takes [batch, 1, 28, 28] and gives ten logits")
    parser.add_argument("output")
    parser.add_argument("--train", nargs="+", help="names or shell patterns of the weights to train; by default all")
    parser.add_argument("--data", default=FASHION_FOLDER)
    options = parser.parse_args()

    images, labels = fashion_mnist("t10k", options.data)
    flipped = (images[:, :, ::-1], labels)
    seen, unseen = train.take(flipped, 0, 8000), train.take(flipped, 8000, 10000)
    model = nn.Imported(ferrule.load(options.model), options.train)
    print("training", ", ".join(model.variables()))

    scoring = {"loss": train.cross_entropy, "metrics": [train.accuracy]}
    print("before", train.evaluate(model, *unseen, **scoring))
    train.fit(model, *seen, optimizer=train.AdamW(1e-3), epochs=2, **scoring)
    ferrule.save(model.graph(), options.output)
    print("after", train.evaluate(nn.Imported(ferrule.load(options.output)), *unseen, **scoring))


if __name__ == "__main__":
    main()
