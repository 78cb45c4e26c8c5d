"""`pgguard mcp`: tools for a model, each call of which is one whole transaction.

Only `server` and `http` import the SDK, which is an extra and takes a second to load.
"""
