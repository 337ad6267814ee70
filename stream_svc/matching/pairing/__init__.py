"""Start and end records to device tasks."""
