"""Code generation that devices share: the abstract emitter, formulas as vector code, and a few whole kernels."""
