"""The public functions of `ferrule.ops` say what they compute."""

from ferrule import ops


def test_every_public_function_has_a_docstring():
    # Functions that are made from the table of elementwise functions have no definition to hold one.
    defined = [name for name in ops.__all__ if getattr(ops, name).__name__ == name]
    assert {"conv", "softmax", "reduce_sum"} <= set(defined)
    assert [name for name in defined if not (getattr(ops, name).__doc__ or "").strip()] == []
