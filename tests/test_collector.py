"""A pause of the cycle collector leaves it as it was."""

import gc
import os

import pytest
from support.processes import python

from ferrule.collector import collector_paused


def test_it_resumes_after_the_outer_block_even_if_that_fails():
    with pytest.raises(KeyError), collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


def test_a_collector_that_the_user_turned_off_stays_off():
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_collects():
    script = """
import gc, os
from ferrule.collector import collector_paused
with collector_paused():
    if not os.fork():
        os._exit(gc.isenabled())
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python("-c", script)[0].strip() == "1"
