"""The CPU's kernels. Each is a frozen description and a function that emits its loop nest.

A unit of work is one iteration of the loops that a module's header marks as parallel.
"""
