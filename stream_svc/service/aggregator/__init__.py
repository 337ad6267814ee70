"""The cluster's half as a service."""
