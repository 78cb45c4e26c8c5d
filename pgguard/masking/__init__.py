"""Masking on the server: which columns are masked, who can read them, and what is installed."""
