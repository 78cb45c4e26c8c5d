"""Runs a SQL file through the proxy as one transaction, at most once."""
