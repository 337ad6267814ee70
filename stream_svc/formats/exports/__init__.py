"""What the Ascend profiler and its companions export: databases, JSON and CSV."""
