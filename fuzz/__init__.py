"""Fuzzes the parsers, and all that their results pass through. docs/fuzzing.md has the method."""
