"""The ledger: the SQL that pgguard installs in a database, its migrations, and its calls."""
