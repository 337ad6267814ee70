"""Parallel layouts, rank tables, HCCL's choice of algorithm and its cost."""
