"""`dataclasses.replace` for a Statement, in a fraction of the time."""

from typing import TYPE_CHECKING

from pgguard.sql.facts import copy_of

__all__ = ["replace"]

if TYPE_CHECKING:  # so that mypy still checks the names and types of the changes
    from dataclasses import replace
else:

    def replace(statement, **changes):
        copy = copy_of(statement)
        for name, value in changes.items():
            setattr(copy, name, value)
        return copy
