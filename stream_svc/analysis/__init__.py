"""Summaries on the node; windows and detectors in the aggregator."""
