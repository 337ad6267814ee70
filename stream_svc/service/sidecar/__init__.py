"""The node's half as a service."""
