"""Writes the sanitizer's buffers as an instrumented kernel does."""
