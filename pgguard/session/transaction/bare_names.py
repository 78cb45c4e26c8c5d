"""Has the server confirm that no bare name stands for a table that the profile forbids.

The check goes in the statement's packet. It raises an error, so that the server skips the rest.
"""

import json
import re
from typing import Final

from pgguard.policy.decide.name_rules import Suspect
from pgguard.policy.decide.pins import identifier
from pgguard.session.context import Context
from pgguard.session.state.internal import InternalQuery
from pgguard.wire.errors import Error

# pg_identify_object sees the catalog as it is now, also at REPEATABLE READ.
_CHECK: Final = b"""
    SELECT pg_catalog.concat('pgguard: forbidden table ', suspect.number)::pg_catalog.int4
    FROM pg_catalog.json_to_recordset($1::pg_catalog.json) suspect (number pg_catalog.int4,
        schema pg_catalog.text, name pg_catalog.text, may_be_new pg_catalog.bool)
    WHERE pg_catalog.quote_ident(suspect.schema) OPERATOR(pg_catalog.=) coalesce(
        (pg_catalog.pg_identify_object('pg_catalog.pg_class'::pg_catalog.regclass,
            pg_catalog.to_regclass(suspect.name), 0)).schema,
        CASE WHEN suspect.may_be_new THEN pg_catalog.quote_ident(pg_catalog.current_schema()) END)
"""
_FOUND: Final = re.compile(rb"pgguard: forbidden table (\d+)")


def check(s: Context, suspects: list[Suspect]) -> None:
    if suspects:
        s.server.send_internal(_Check(s, suspects))


class _Check(InternalQuery):
    def __init__(self, s: Context, suspects: list[Suspect]) -> None:
        rows = [
            {
                "number": number,
                "schema": each.table.schema,
                "name": identifier(each.table.name),
                "may_be_new": each.may_be_new,
            }
            for number, each in enumerate(suspects)
        ]
        super().__init__(_CHECK, (s.dialect.encode(json.dumps(rows, ensure_ascii=False)),))
        self._request = s.request
        self._permissions = s.rules.permissions
        self._suspects = suspects

    def fail(self, error: Error) -> None:
        super().fail(error)
        found = _FOUND.search(error.message)
        failure = self._request.failure
        if found is not None and failure is not None and failure.refusal is None:
            failure.refuse(self._permissions.names.refusal_of(self._suspects[int(found[1])]))
