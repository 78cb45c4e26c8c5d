"""Fuzz targets. Each has `test_one(data)`, which raises on a finding, and `seeds()`."""

TARGETS = ("startup", "frontend", "backend", "key", "session")
