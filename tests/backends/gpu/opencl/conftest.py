import pytest


@pytest.fixture(params=["cpu", "gpu"])
def kernels(request, opencl_driver, monkeypatch):
    """Both families of templates, whatever the device is."""
    monkeypatch.setenv("FERRULE_OPENCL_KERNELS", request.param)
    return request.param
