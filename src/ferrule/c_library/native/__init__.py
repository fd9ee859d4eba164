"""The code behind the header, as LLVM IR. It does for the runner what `runtime` does in Python."""
