"""The self-test's networks as graphs with their feeds, whole and small."""

from functools import partial

from ferrule.tooling.selftest.networks import bert, resnet

small_resnet = partial(resnet, batch=3, side=22, width=8, blocks=(2, 1), classes=10)
small_bert = partial(bert, batch=2, length=21, width=32, heads=2, layers=2, words=50, is_masked=True)


def _built(make, dtype, **sizes):
    network = make(dtype, **sizes)
    return network.build()[0], network.feeds


SMALL = {"resnet": partial(_built, small_resnet), "bert": partial(_built, small_bert)}
WHOLE = {"resnet50": partial(_built, resnet), "minilm": partial(_built, bert, is_masked=True)}
