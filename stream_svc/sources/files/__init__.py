"""The ways of reading files that every input shares."""
