"""`OrtValue` and IO binding. A test that takes `module` also runs on ONNX Runtime, which proves what it expects."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from support.models import floats, model_bytes

from ferrule import ort

PAIR = model_bytes("g (float[N,2] x) => (float[N,2] y, float[N,2] z) { y = Neg(x) z = Abs(x) }")


@pytest.fixture(params=[ort, onnxruntime], ids=["ferrule", "onnxruntime"])
def module(request):
    return request.param


def test_a_value_describes_and_shares_its_array(module):
    x = floats(3, 2)
    value = module.OrtValue.ortvalue_from_numpy(x)
    assert (value.shape(), value.data_type(), value.element_type()) == ([3, 2], "tensor(float)", onnx.TensorProto.FLOAT)
    assert (value.device_name(), value.data_ptr(), value.tensor_size_in_bytes()) == ("cpu", x.ctypes.data, 24)
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence() and not value.is_sparse_tensor()
    value.update_inplace(np.ones((3, 2), np.float32))
    assert (x == 1).all() and np.shares_memory(np.from_dlpack(value), x)
    assert module.OrtValue.from_dlpack(x).data_ptr() == x.ctypes.data
    assert module.OrtValue.ortvalue_from_shape_and_type([4], onnx.TensorProto.INT64).numpy().dtype == np.int64
    with pytest.raises(RuntimeError):
        value.update_inplace(floats(5))
    with pytest.raises(RuntimeError):
        module.OrtValue.ortvalue_from_numpy(x, "cann")


def test_values_are_feeds_and_results(module):
    session, x = module.InferenceSession(PAIR), floats(3, 2)
    feeds = {"x": module.OrtValue.ortvalue_from_numpy(x)}
    assert np.array_equal(session.run(["y"], feeds)[0], -x)
    assert np.array_equal(session.run_with_ort_values(["z"], feeds)[0].numpy(), abs(x))


def test_bits_can_be_given_an_onnx_type(module):
    session = module.InferenceSession(model_bytes("g (bfloat16[2] x) => (float[2] y) { y = Cast <to = 1> (x) }"))
    bits = np.array([1.5, -3], ml_dtypes.bfloat16).view(np.uint16)
    value = module.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert session.run(None, {"x": value})[0].tolist() == [1.5, -3]


def test_unallocated_outputs_come_in_the_order_of_binding(module):
    session, x = module.InferenceSession(PAIR), floats(3, 2)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("z")
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert np.array_equal(binding.copy_outputs_to_cpu(), [abs(x), -x])
    assert np.array_equal(binding.get_outputs()[1].numpy(), -x)


def test_bound_memory_is_read_and_written_at_each_run(module):
    session = module.InferenceSession(PAIR)
    x, y, z = np.zeros((3, 3, 2), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("z", module.OrtValue.ortvalue_from_numpy(z))
    for seed in range(2):
        x[...] = floats(3, 2, seed=seed)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert np.array_equal([y, z], [-x, abs(x)])


def test_bad_bindings_are_refused(module):
    session = module.InferenceSession(PAIR)
    binding = session.io_binding()
    with pytest.raises(RuntimeError, match="other"):
        binding.bind_cpu_input("other", floats(3, 2))
    binding.bind_cpu_input("x", floats(3, 2))
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    binding.bind_ortvalue_output("y", module.OrtValue.ortvalue_from_shape_and_type([4, 2], np.float32))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("cpu", 0, np.float32, [3, 2], 0), "null"),
        (("cpu", 0, object, [1], 64), "numeric"),
        (("cann", 0, 1, [1], 64), "cann"),
    ],
)
def test_addresses_that_cannot_be_read_are_refused(arguments, words):
    with pytest.raises(RuntimeError, match=words):
        ort.InferenceSession(PAIR).io_binding().bind_input("x", *arguments)


def test_a_bound_input_of_the_wrong_type_is_a_runtime_error(module):
    session = module.InferenceSession(PAIR)
    binding = session.io_binding()
    binding.bind_output("y")
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("x", np.ones((3, 2), np.int64))
        session.run_with_iobinding(binding)


def test_a_value_is_made_from_a_capsule_and_gives_one(module):
    x = floats(3, 2)
    value = module.OrtValue.from_dlpack(x.__dlpack__())
    value.update_inplace(np.ones((3, 2), np.float32))
    assert (x == 1).all()
    assert (
        module.OrtValue.from_dlpack(module.OrtValue(value._ortvalue)._ortvalue.to_dlpack()).data_ptr() == x.ctypes.data
    )


def test_a_bfloat16_tensor_of_another_library_is_a_feed():
    class Foreign:
        def __dlpack__(self, **options):
            return tensor.__dlpack__(**options)

    bits = np.array([1.5, -3], ml_dtypes.bfloat16).view(np.uint16)
    tensor = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    session = ort.InferenceSession(model_bytes("g (bfloat16[2] x) => (float[2] y) { y = Cast <to = 1> (x) }"))
    for feed in (Foreign(), ort.OrtValue.from_dlpack(Foreign())):
        assert session.run(None, {"x": feed})[0].tolist() == [1.5, -3]
