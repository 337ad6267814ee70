"""Event lines and msMonitor files."""
