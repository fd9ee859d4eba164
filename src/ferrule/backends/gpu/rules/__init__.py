"""Lowering rules: which GPU kernel runs an op."""
