"""Convolution and pooling kernels that are not plain GEMMs."""
