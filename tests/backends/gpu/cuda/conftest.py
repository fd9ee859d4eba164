import functools
import shutil

import pytest
from support.cuda.stand_in import StandIn, build_machine

from ferrule.backends.gpu.cuda import bindings, device, list_cards, memory
from ferrule.errors import UnsupportedError


@pytest.fixture(scope="session")
def compiler():
    return shutil.which("cc") or pytest.skip("there is no C compiler")


@pytest.fixture(scope="session")
def machine(compiler, tmp_path_factory):
    return build_machine(compiler, tmp_path_factory.mktemp("machine"))


@pytest.fixture
def install(machine, monkeypatch):
    """A function that puts a new stand-in in the driver's place. A real driver's state is put back afterwards."""
    made = []

    def install(**settings):
        made.append(stand_in := StandIn(machine, **settings))
        monkeypatch.setattr(bindings, "open_library", lambda: stand_in.library)
        monkeypatch.setattr(bindings, "_api", functools.cache(bindings._api.__wrapped__))
        monkeypatch.setattr(device, "_driver", functools.cache(device._driver.__wrapped__))
        return stand_in

    yield install
    for stand_in in made:
        assert not stand_in.faults, "\n".join(stand_in.faults)
        assert not stand_in.contexts() and not stand_in.capture_mode()


@pytest.fixture
def stand_in(install):
    return install()


@pytest.fixture
def real_card():
    try:
        return list_cards()[0]
    except UnsupportedError as error:
        pytest.skip(str(error))


@pytest.fixture
def card(request, monkeypatch):
    """A stand-in of some compute capability, or the real card. Each buffer is an allocation of exactly its size."""
    if request.param == "real":
        return request.getfixturevalue("real_card")
    monkeypatch.setenv("FERRULE_GUARD", "1")
    monkeypatch.setattr(memory, "size_class", lambda size: max(size, 1))
    return request.getfixturevalue("install")(capability=request.param)
