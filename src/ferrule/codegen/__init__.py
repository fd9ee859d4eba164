"""Emission that devices share: formulas as vector code, and kernels shared between steps."""
