"""A job's text logs: PyTorch's and torchrun's output, and CANN's plog files."""
