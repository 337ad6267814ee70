"""Start and end logs to device tasks, named tasks and collectives."""
