"""Writing LLVM IR, turning it into machine code, and keeping that code for the next process."""
