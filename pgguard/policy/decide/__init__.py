"""Pure decisions: from a profile, a transaction's state and a statement, to a plan."""
