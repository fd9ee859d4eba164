"""Loop templates. Each is a frozen description of a kernel and a function that emits its code."""
