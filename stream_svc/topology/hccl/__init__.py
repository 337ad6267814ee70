"""HCCL's choice of collective algorithm: what it configures, what really runs, and what that costs."""
