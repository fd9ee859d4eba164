"""The CPU device: loop templates, the rules that choose them, and their launching."""

from ferrule.backends.cpu.device import Cpu

__all__ = ["Cpu"]
