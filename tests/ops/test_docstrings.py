"""The public functions of `ferrule.ops` say what they compute."""

from ferrule import ops


def test_every_public_function_has_a_docstring():
    assert {"conv", "softmax", "add"} <= set(ops.__all__)
    assert [name for name in ops.__all__ if not (getattr(ops, name).__doc__ or "").strip()] == []
