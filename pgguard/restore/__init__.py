"""Brings back dropped tables, dropped columns and retyped values: see `runner`."""
