"""Rewrites a statement so that it runs without the privilege on masked columns.

Each reference to a masked column is replaced where it stands, so one that is missed fails in
Postgres. A mask is followed through subqueries, and any use that would need the real value is
refused. `rewriter.rewrite` is the way in.
"""
