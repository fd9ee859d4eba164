"""A model as a C library: its artifact in an object file, with the code that stands in for Python around it."""
