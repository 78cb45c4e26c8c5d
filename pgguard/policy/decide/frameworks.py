"""Recognises well-known frameworks by their tables and traffic, and names the key that admits them.

It only ever gives advice: no verdict rests on it, since anyone can name a table `checkpoints`.
"""

from dataclasses import dataclass
from typing import Final

from pgguard.policy.decide.refusal import Rule
from pgguard.policy.file.patterns import Globs
from pgguard.sql.facts import Statement


@dataclass(frozen=True)
class Framework:
    name: str
    key: str  # of the profile


# The framework writes these by itself, often outside any transaction.
_OWN_TABLES: Final = {
    "LangGraph": "checkpoints checkpoint_blobs checkpoint_writes checkpoint_migrations "
    "store store_vectors store_migrations vector_migrations",
    "LangChain PGVector": "langchain_pg_collection langchain_pg_embedding",
    "LangChain": "langchain_key_value_stores message_store upsertion_record",
    "Alembic": "alembic_version",
    "Django": "django_migrations django_session django_content_type",
    "Knex": "knex_migrations knex_migrations_lock",
    "Sequelize": "SequelizeMeta SequelizeData",
    "drizzle": "__drizzle_migrations",
    "Prisma": "_prisma_migrations",
    "Flyway": "flyway_schema_history",
    "Liquibase": "databasechangelog databasechangeloglock",
    "Rails or a like migration runner": "schema_migrations ar_internal_metadata",
}
_BY_TABLE: Final = {
    table: Framework(name, "autocommit_tables")
    for name, tables in _OWN_TABLES.items()
    for table in tables.split()
}
_DBT_TABLES: Final = Globs(["*__dbt_tmp*", "*__dbt_backup"])
_DBT: Final = Framework("dbt", "phantom_transactions")
_SEQUELIZE_FUNCTION: Final = "pg_temp.testfunc"  # made by findOrCreate

_LIFTED_FOR_OWN_TABLES: Final = (
    Rule.WRITE_OUTSIDE_TRANSACTION,
    Rule.MULTI_STATEMENT_WRITE,
    Rule.KEY_REQUIRED,
    Rule.ALREADY_APPLIED,
    Rule.BUDGET_EXHAUSTED,
)


def framework_of(table: str) -> Framework | None:
    """`table` is a table's own name, without its schema."""
    return _DBT if _DBT_TABLES.match(table) else _BY_TABLE.get(table)


def admitting(
    rule: Rule, key: str, statement: Statement | None, application_name: str
) -> Framework | None:
    """Whose traffic a refusal met, with the key to change. `key` is the refusal's own."""
    is_dbt = application_name == "dbt"
    if rule is Rule.PHANTOM_TRANSACTION:
        return _DBT if is_dbt else None
    if statement is None:
        return None
    owners = [framework_of(table.name) for table in statement.tables]
    owner = _DBT if is_dbt else next((each for each in owners if each is not None), None)
    if rule is Rule.NOT_ALLOWED:
        if _SEQUELIZE_FUNCTION in statement.redacted and key in ("", "temporary_objects"):
            return Framework("Sequelize", "temporary_objects")
        return Framework(owner.name, key) if owner is not None and key else None
    if owner is None or rule not in _LIFTED_FOR_OWN_TABLES:
        return None
    if owner is not _DBT:
        return owner if all(owners) else None
    is_lone = rule is Rule.WRITE_OUTSIDE_TRANSACTION or rule is Rule.MULTI_STATEMENT_WRITE
    return Framework("dbt", "autocommit_writes") if is_lone else None
