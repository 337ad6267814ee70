"""Fuzzes the parsers, and all that their results pass through. docs/dev/fuzzing.md has the method."""
