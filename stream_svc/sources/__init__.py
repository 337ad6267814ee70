"""Finds inputs and follows them."""
