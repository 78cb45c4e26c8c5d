"""pgguard, a Postgres proxy that holds AI agents to transaction discipline.

These packages are internal: they may change in any release.
"""

__version__ = "0.3.0"
