import os

import pytest

from ferrule.backends.gpu.opencl.discovery import all_devices
from ferrule.cache import finish_writing
from ferrule.compiler.source import version_digest
from ferrule.errors import UnsupportedError

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["FERRULE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_earlier_models(request, monkeypatch):
    """Tests share compiled kernels, but none starts from a model that another has cached."""
    monkeypatch.setattr("ferrule.compiler.store.version_digest", lambda: request.node.nodeid + version_digest())
    yield
    finish_writing()


@pytest.fixture(scope="session")
def opencl_driver(tmp_path_factory):
    os.environ.setdefault("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
    try:
        all_devices()
    except UnsupportedError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def needs_of_markers(request):
    if request.node.get_closest_marker("opencl"):
        request.getfixturevalue("opencl_driver")
