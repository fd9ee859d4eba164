"""Reverse-mode differentiation. A gradient is a graph like any other, so it can be differentiated in turn."""

from ferrule.autodiff.interface import grad, gradients, stop_gradient

__all__ = ["grad", "gradients", "stop_gradient"]
