"""Train a small convolutional network on Fashion-MNIST, and save it as ONNX.

apt install dataset-fashion-mnist
python examples/fashion_mnist.py
mpiexec -n 2 python examples/fashion_mnist.py --batch-size 16    # The same batches, shared by two processes.
"""

import argparse

from example_data import FASHION_FOLDER, fashion_mnist

import ferrule
from ferrule import nn, train


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv(32, 3, nn.relu, padding="same"),
        nn.MaxPool(2),
        nn.flatten,
        nn.Dense(100, nn.relu),
        nn.Dense(10),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default=FASHION_FOLDER, help="the folder with the four .gz files")
    parser.add_argument("--output", default="fashion.onnx")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--checkpoint", help="a file to keep progress in, and to resume from")
    parser.add_argument("--plot", help="a picture to draw the history in")
    options = parser.parse_args()

    model = network()
    history = train.fit(
        model,
        *fashion_mnist("train", options.data),
        loss=train.cross_entropy,
        optimizer=train.SGD(0.01, momentum=0.9, clip_norm=20),
        metrics=[train.accuracy],
        validation=fashion_mnist("t10k", options.data),
        batch_size=options.batch_size,
        epochs=options.epochs,
        checkpoint=options.checkpoint,
        threads=options.threads,
    )
    print(f"test accuracy {history['validation_accuracy'][-1]:.2%}")
    ferrule.save(model.graph(), options.output)
    if options.plot:
        history.plot(options.plot)


if __name__ == "__main__":
    main()
