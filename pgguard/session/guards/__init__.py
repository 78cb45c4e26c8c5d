"""The guards that must send SQL to enforce something. `guard_set` calls them in their order."""
