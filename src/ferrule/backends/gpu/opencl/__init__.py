"""The OpenCL device: a printer of OpenCL C 1.2, and a driver on pyopencl, which is imported only when one is opened."""
