"""The parts of `onnxruntime.transformers` that Optimum uses."""

import numpy as np
import onnx
import pytest
from support.models import floats, model

from ferrule.ort.transformers.io_binding_helper import TypeHelper
from ferrule.ort.transformers.optimizer import optimize_model

TEXT = (
    "g (float[n,64] x) => (float[n,64] y) { [p] p = MatMul(x, w) [s] s = Add(x, p) [y] y = LayerNormalization(s, g) }"
)


def test_types():
    assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is np.float32
    assert TypeHelper.ort_type_to_numpy_type("tensor(bool)") is bool
    assert TypeHelper.ort_type_to_onnx_type("tensor(bfloat16)") == onnx.TensorProto.BFLOAT16
    with pytest.raises(ValueError, match="no tensor type"):
        TypeHelper.ort_type_to_numpy_type("seq(tensor(float))")


@pytest.mark.parametrize("is_external", [False, True])
def test_the_optimiser_keeps_the_model_and_finds_its_nodes(tmp_path, is_external):
    with pytest.warns(UserWarning, match="as it is"):
        kept = optimize_model(model(TEXT, w=floats(64, 64), g=floats(64)), "bert", num_heads=2)
    (norm,) = kept.get_nodes_by_op_type("LayerNormalization")
    assert [node.name for node in kept.match_parent_path(norm, ["Add", "MatMul"], [0, None])] == ["s", "p"]
    assert kept.match_parent_path(norm, ["Add", "MatMul"], [0, 0]) is None
    assert kept.get_children(*kept.get_parents(norm)) == [norm]
    assert {op for op, count in kept.get_fused_operator_statistics().items() if count} == {"LayerNormalization"}
    kept.save_model_to_file(str(tmp_path / "a.onnx"), is_external)
    saved = onnx.load(tmp_path / "a.onnx").graph
    assert saved.node == kept.graph().node and (tmp_path / "a.onnx.data").exists() == is_external
    assert np.array_equal(onnx.numpy_helper.to_array(saved.initializer[0]), floats(64, 64))
