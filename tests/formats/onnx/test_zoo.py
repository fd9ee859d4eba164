"""Real models agree with ONNX Runtime, at their listed shapes and at others."""

import numpy as np
import onnx
import pytest
from support.zoo import MODELS, load_zoo, model_path, oracle

import ferrule


def test_every_model_is_listed():
    assert MODELS.keys() == load_zoo().MODELS.keys()


@pytest.mark.parametrize("name", MODELS)
def test_model_agrees_with_onnxruntime(name):
    zoo = load_zoo()
    path, (tolerance, other_feeds) = model_path(zoo, name), MODELS[name]
    requests = [zoo.feeds(name), *other_feeds(zoo, name)]
    session = oracle(path)
    expected = [session.run(None, feeds) for feeds in requests]
    del session
    program = ferrule.compile(ferrule.load(path))
    for feeds, wanted in zip(requests, expected, strict=True):
        for (output, ours), theirs in zip(program.run(feeds).items(), wanted, strict=True):
            where = f"{output} for {[value.shape for value in feeds.values()][:3]}"
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
            assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max(), where
    assert (program.host_ops, program.compilations) == ([], 1)


@pytest.mark.parametrize("name", ["resnet50_int8", "minilm_int8"])
def test_the_first_quantised_activations_are_the_same(name):
    zoo = load_zoo()
    model, feeds = onnx.load(model_path(zoo, name)), zoo.feeds(name)
    names = [node.output[0] for node in model.graph.node if node.op_type.endswith("QuantizeLinear")][:5]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    expected = oracle(model.SerializeToString(), optimize=False).run(names, feeds)
    results = ferrule.compile(ferrule.load(model), outputs=names).run(feeds)
    assert len(names) == 5
    for output, theirs in zip(names, expected, strict=True):
        steps = np.abs(results[output].astype(np.int32) - theirs)
        assert steps.max() <= 2 and steps.mean() < 0.01, output
