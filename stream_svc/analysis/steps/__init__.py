"""Puts the ranks' steps side by side."""
