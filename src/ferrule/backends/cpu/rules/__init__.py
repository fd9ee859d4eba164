"""Lowering rules: which CPU kernel runs an op, with what layout and blocking."""
