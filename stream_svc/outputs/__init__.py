"""Prometheus metrics, the HTTP API, the status page, the terminal report and exports."""
