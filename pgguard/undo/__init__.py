"""Reads the journal, and takes recorded work back. `history` finds work, and `runner` undoes it."""
