"""Kernel templates. Each is written once against `GpuBuilder`, and every printer serves it."""
