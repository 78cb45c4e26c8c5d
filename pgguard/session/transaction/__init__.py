"""Where a transaction begins, fails and ends, with its wrapper, savepoints and fence."""
