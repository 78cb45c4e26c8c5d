"""`dataclasses.replace` for a Statement, in a fraction of the time."""

from dataclasses import fields
from operator import attrgetter
from typing import TYPE_CHECKING, Final

from pgguard.sql.facts import Statement

__all__ = ["replace"]

_VALUES: Final = attrgetter(*[field.name for field in fields(Statement)])

if TYPE_CHECKING:  # so that mypy still checks the names and types of the changes
    from dataclasses import replace
else:

    def replace(statement, **changes):
        copy = Statement(*_VALUES(statement))
        for name, value in changes.items():
            setattr(copy, name, value)
        return copy
