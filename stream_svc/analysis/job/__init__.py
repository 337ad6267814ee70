"""The aggregator's picture of one job."""
