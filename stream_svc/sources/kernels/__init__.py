"""The inputs of the kernel checks."""
