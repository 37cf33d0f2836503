"""Logs, counters and traces of a running app. What needs an extra is imported on demand."""
