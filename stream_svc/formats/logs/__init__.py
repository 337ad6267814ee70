"""A job's text logs: the lines that tell of timeouts and failed ranks."""
