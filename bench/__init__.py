"""Measures pgguard against PgBouncer. Run it with `make bench`."""
