"""The GPU's kernels. Each is written once against `GpuBuilder`, and printed as OpenCL C or as PTX.

The words are OpenCL's: a work-item is a CUDA thread, a group is a block, and local memory is shared memory. A
"processor" is a CPU behind an OpenCL driver. It gets loop nests of its own, with vectors and no local memory.
"""
