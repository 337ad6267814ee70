"""The history of incidents, and each card's record across jobs."""
