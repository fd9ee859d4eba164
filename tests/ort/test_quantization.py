"""`onnxruntime.quantization`, as its users and Optimum call it."""

import onnx
import pytest
from onnx import TensorProto
from support.models import floats
from support.quantizing import dense, distance, on_ferrule, on_peer, op_types, residual, samples

from ferrule.errors import UnsupportedError
from ferrule.ort import quantization as q
from ferrule.ort.quantization.onnx_quantizer import ONNXQuantizer
from ferrule.ort.quantization.registry import QDQRegistry


class Reader(q.CalibrationDataReader):
    def __init__(self, batches):
        self.batches = iter(batches)

    def get_next(self):
        return next(self.batches, None)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "small.onnx"


def matrices(path):
    return {tensor.data_type for tensor in onnx.load(path).graph.initializer if min([*tensor.dims, 0, 0][:2]) > 1}


@pytest.mark.parametrize("name", ["QuantType", "QuantFormat", "QuantizationMode", "CalibrationMethod"])
def test_enumerations_are_the_peers(name):
    from onnxruntime import quantization as peer

    ours, theirs = ([(str(item), item.value) for item in getattr(module, name)] for module in (q, peer))
    assert ours == theirs


def test_dynamic(tmp_path, out):
    q.quant_pre_process(dense(), source := tmp_path / "model.onnx", skip_symbolic_shape=True)
    q.quantize_dynamic(source, out, ["MatMul"], weight_type=q.QuantType.QUInt8, use_external_data_format=True)
    assert op_types(out).count("MatMulInteger") == 3 and matrices(out) == {TensorProto.UINT8}
    assert (tmp_path / "small.onnx.data").exists()
    feeds = {"x": floats(5, 40)}
    assert distance(on_peer(out, feeds), on_peer(dense(), feeds)) < 0.04
    q.quantize_dynamic(source, out, nodes_to_quantize=["first", "second"], nodes_to_exclude=["first"])
    assert op_types(out).count("MatMulInteger") == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "activation_type": q.QuantType.QUInt8, "weight_type": q.QuantType.QUInt8},
        {"calibrate_method": q.CalibrationMethod.Percentile, "extra_options": {"ActivationSymmetric": True}},
    ],
)
def test_static(options, out):
    q.quantize_static(residual(), out, Reader(samples(2, 4, 12, 12)), **options)
    onnx.checker.check_model(out, full_check=True)
    feeds = {"x": floats(1, 4, 12, 12)}
    expected = on_peer(residual(), feeds)
    assert 1e-3 < distance(on_peer(out, feeds), expected) < 0.08 and distance(on_ferrule(out, feeds), expected) < 0.08


def test_the_objects_that_optimum_drives(out):
    calibrator = q.create_calibrator(dense(), [], extra_options={"symmetric": False, "percentile": None})
    calibrator.collect_data(Reader({"x": feeds["x"].tolist()} for feeds in samples(80, 40)))
    common = {"per_channel": False, "reduce_range": True, "nodes_to_quantize": [], "nodes_to_exclude": []}
    common |= {"weight_qType": q.QuantType.QInt8, "activation_qType": q.QuantType.QUInt8}
    common |= {"model": dense(), "op_types_to_quantize": list(QDQRegistry)}
    static = q.QDQQuantizer(tensors_range=calibrator.compute_data(), **common)
    dynamic = ONNXQuantizer(mode=q.QuantizationMode.IntegerOps, static=False, tensors_range=None, **common)
    feeds = {"x": floats(5, 40)}
    for quantizer, op_type in ((static, "QuantizeLinear"), (dynamic, "DynamicQuantizeLinear")):
        assert isinstance(quantizer.quantize_model(), onnx.ModelProto)
        quantizer.model.save_model_to_file(str(out), False)
        assert op_types(out).count(op_type) == 3
        assert distance(on_peer(out, feeds), on_peer(dense(), feeds)) < 0.08


def test_what_differs_is_said(out):
    with pytest.warns(UserWarning, match="QDQ"), pytest.warns(UserWarning, match="no Entropy"):
        options = {"quant_format": q.QuantFormat.QOperator, "calibrate_method": q.CalibrationMethod.Entropy}
        q.quantize_static(dense(), out, Reader(samples(4, 40)), **options)
    with pytest.warns(UserWarning, match="no layer was quantised"):
        q.quantize_dynamic(dense(), out, ["LSTM"])
    with pytest.raises(UnsupportedError, match="QInt16"):
        q.quantize_dynamic(dense(), out, weight_type=q.QuantType.QInt16)
