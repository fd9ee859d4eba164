"""Loading and running an artifact. Nothing here knows of graphs or of LLVM."""
