"""Goodput: the share of a job's time that trained, and the rest by what it was lost to."""
