"""Generating text with decoders and encoder-decoder models."""

from ferrule.generation.generator import TextGenerator

__all__ = ["TextGenerator"]
