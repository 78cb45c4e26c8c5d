"""autocommit_tables: which statements touch nothing but a framework's own state."""

from pgguard.policy.file.model import Profile
from pgguard.policy.file.patterns import QualifiedGlobs
from pgguard.sql.facts import Kind, Name, Statement
from pgguard.sql.functions import is_harmless


class AutocommitTables:
    def __init__(self, profile: Profile) -> None:
        self._globs = QualifiedGlobs(profile.autocommit_tables)
        self._path = profile.search_path or ("",)

    def cover(self, statement: Statement) -> bool:
        if not statement.tables or not _reaches_no_further(statement):
            return False
        return all(self._holds(table) for table in statement.tables)

    def hold(self, quoted_name: str) -> bool:
        schema, _, name = quoted_name.replace('"', "").partition(".")
        if not name:  # an estimate has names as the text spells them
            return bool(schema) and self._holds(Name("", schema))
        return self._globs.surely(schema, name)

    def _holds(self, table: Name) -> bool:
        schemas = (table.schema,) if table.schema else self._path
        return all(self._globs.surely(schema, table.name) for schema in schemas)


def _reaches_no_further(statement: Statement) -> bool:
    if statement.kind is not Kind.DDL and statement.kind is not Kind.MAINTENANCE:
        return statement.plain
    if statement.hides_sql or statement.restructures or statement.namesakes:
        return False
    return all(is_harmless(function) for function in statement.functions)
