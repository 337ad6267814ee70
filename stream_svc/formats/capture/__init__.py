"""The raw files of the Ascend profiler, decoded into columns."""
