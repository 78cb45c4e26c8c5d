"""Turns the sessions' counters and events into metrics, logs, the audit log and a status page."""
