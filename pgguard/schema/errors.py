"""Why the ledger cannot be used or changed."""


class LedgerError(Exception):
    """The database is in a state that pgguard must not change. The message is for the user."""
