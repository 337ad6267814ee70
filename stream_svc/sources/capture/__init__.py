"""Raw captures of the Ascend profiler."""
