"""Elementwise kernels, copies and changes of layout."""
