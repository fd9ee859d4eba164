"""Rewrites that suit every device: folding, algebra, and recognising the layers that exporters take apart."""

from ferrule.passes.pipeline import decompose, optimize

__all__ = ["decompose", "optimize"]
