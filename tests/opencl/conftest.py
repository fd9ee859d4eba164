import os

import pytest

from ferrule.backends.gpu.opencl.discovery import all_devices
from ferrule.errors import UnsupportedError


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    os.environ.setdefault("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
    try:
        all_devices()
    except UnsupportedError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["cpu", "gpu"])
def kernels(request, driver, monkeypatch):
    """Both families of templates, whatever the device is."""
    monkeypatch.setenv("FERRULE_OPENCL_KERNELS", request.param)
    return request.param
