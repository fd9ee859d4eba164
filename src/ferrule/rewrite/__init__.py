"""The pattern engine: describe a piece of graph, say what replaces it, and apply such rules until none fits."""

from ferrule.rewrite.driver import rewrite
from ferrule.rewrite.patterns import Pattern, anything, constant, either, of
from ferrule.rewrite.rules import Declined, Refusal, Rule, rule

__all__ = ["Declined", "Pattern", "Refusal", "Rule", "anything", "constant", "either", "of", "rewrite", "rule"]
