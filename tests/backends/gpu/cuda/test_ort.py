"""CUDAExecutionProvider, and values that live on the card."""

import ctypes

import numpy as np
import pytest
from onnx import parser
from support.cuda.running import AMPERE, REAL, Foreign, on, read_through_dlpack
from support.models import floats

from ferrule import onnx_backend, ort
from ferrule.backends.gpu.cuda import bindings
from ferrule.ort.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
MODEL = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (float[n, 3] x, int64[2] rows) => (float[n, 3] y, float[2, 3] z) { y = Neg(x) z = Gather(x, rows) }""")
X, ROWS = floats(4, 3), np.array([3, 0])


def session(*providers):
    return ort.InferenceSession(MODEL.SerializeToString(), providers=providers or [CUDA, CPU])


def test_the_first_provider_runs_the_model(stand_in):
    assert (ort.get_available_providers(), ort.get_device()) == ([CUDA, CPU], "GPU")
    chosen = session(CPU, CUDA)
    chosen.run(None, {"x": X, "rows": ROWS})
    assert chosen.get_providers() == [CPU] and not stand_in.calls
    chosen.set_providers([CUDA], [{"device_id": "0", "arena_extend_strategy": "kSameAsRequested"}])
    np.testing.assert_array_equal(chosen.run(["z"], {"x": X, "rows": ROWS})[0], X[ROWS])
    assert chosen.get_provider_options() == {CUDA: {"device_id": "0"}, CPU: {}} and stand_in.calls["cuLaunchKernel"]


def test_a_provider_that_cannot_be_used_says_why(stand_in, install, monkeypatch):
    with pytest.warns(UserWarning, match="no device 'cuda:3'.*runs on CPUExecutionProvider"):
        assert session((CUDA, {"device_id": 3}), CPU).get_providers() == [CPU]
    install()
    monkeypatch.setattr(bindings, "open_library", lambda: ctypes.CDLL("libno-such-driver.so"))
    assert (ort.get_available_providers(), ort.get_device()) == ([CPU], "CPU")
    with pytest.warns(UserWarning, match="install NVIDIA's display driver"):
        assert session().get_providers() == [CPU]
    with pytest.raises(Fail, match="install NVIDIA's display driver"):
        ort.OrtValue.ortvalue_from_numpy(X, "cuda")


@pytest.mark.parametrize("call", ["cuDevicePrimaryCtxRetain", "cuStreamCreate", "cuMemHostAlloc"])
def test_a_full_card_leaves_the_model_to_the_next_provider(stand_in, call):
    stand_in.failing[call] = 2
    with pytest.warns(UserWarning, match="out of memory.*runs on CPUExecutionProvider"):
        assert session().get_providers() == [CPU]
    assert not onnx_backend.supports_device("CUDA")
    stand_in.failing.clear()
    assert session().get_providers() == [CUDA, CPU]


@on(AMPERE, REAL)
def test_values_and_bindings_on_the_card():
    x = ort.OrtValue.ortvalue_from_numpy(X * 0, "cuda", 0)
    assert (x.device_name(), x.shape(), x.data_type(), x.tensor_size_in_bytes()) == (
        "cuda",
        [4, 3],
        "tensor(float)",
        48,
    )
    x.update_inplace(X)
    z = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, "cuda", 0)
    binding = (model := session()).io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [4, 3], x.data_ptr())
    binding.bind_cpu_input("rows", ROWS)
    binding.bind_output("z", "cuda", 0, np.float32, [2, 3], z.data_ptr())
    for place in ("cuda", "cpu"):
        binding.bind_output("y", place)
        model.run_with_iobinding(binding)
        assert binding.get_outputs()[1].device_name() == place
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[1], -X)
    np.testing.assert_array_equal(z.numpy(), X[ROWS])
    np.testing.assert_array_equal(model.run(["y"], {"x": z, "rows": ROWS % 2})[0], -X[ROWS])
    binding.bind_cpu_input("rows", ROWS + 1)
    with pytest.raises(InvalidArgument, match="got index 4"):
        model.run_with_iobinding(binding)


def test_a_binding_of_our_own_values_leaves_a_capture_alone(stand_in):
    stand_in.is_capturing = True
    binding = (model := session()).io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X, "cuda"))
    binding.bind_cpu_input("rows", ROWS)
    binding.bind_output("z", "cuda")
    model.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], X[ROWS])


def test_another_librarys_tensor_by_address_or_by_dlpack(stand_in):
    binding = (model := session()).io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [4, 3], Foreign(stand_in, X, offset=4).start + 4)
    binding.bind_ortvalue_input("rows", ort.OrtValue.from_dlpack(Foreign(stand_in, ROWS)))
    binding.bind_output("z", "cuda")
    model.run_with_iobinding(binding)
    np.testing.assert_array_equal(read_through_dlpack(stand_in, binding.get_outputs()[0]), X[ROWS])
