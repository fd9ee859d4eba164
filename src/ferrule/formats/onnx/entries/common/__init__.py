"""Helpers that the entries of several domains share."""
