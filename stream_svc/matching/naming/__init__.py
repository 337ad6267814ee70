"""Names device tasks from the host's records."""
