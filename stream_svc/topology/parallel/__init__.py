"""Parallel layouts, and the view of a job that the vendor's MindStudio Insight gives."""
