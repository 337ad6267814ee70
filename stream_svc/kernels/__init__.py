"""The sanitizer's recorder and checks, and the assemble overlap check."""
