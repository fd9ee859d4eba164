"""The NumPy device that every other device is checked against."""

from ferrule.backends.reference.interpreter import interpret

__all__ = ["interpret"]
