"""Names the slow rank of a training cluster, live, with its cause and its cost."""

__version__ = "0.1.0"
