"""The journal: each changed row of a watched table, before and after. See docs/journal.md."""
