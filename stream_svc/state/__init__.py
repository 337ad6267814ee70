"""The state folder: its store, and the upgrades of what earlier releases saved."""
