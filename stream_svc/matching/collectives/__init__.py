"""Named tasks to collectives."""
