"""The Ascend profiler's exports."""
