"""Traces and dumps."""
