"""Wrappers around other libraries' functions. Each passes arguments, results and exceptions on unchanged."""
