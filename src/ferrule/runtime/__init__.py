"""What compiled code runs on: memory, the thread pool, and the loop that walks a table of steps."""
