"""`pgguard init`: from a database and two roles to a guarded agent. `steps` lists what it does."""
