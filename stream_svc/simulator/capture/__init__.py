"""Writes a job as raw Ascend profiler captures.

The byte layouts are written here a second time, apart from the readers in `stream_svc.formats`, so that
each side checks the other.
"""
