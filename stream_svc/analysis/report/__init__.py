"""Turns one window's findings into a job's report."""
