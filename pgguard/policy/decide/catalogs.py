"""How table rules treat Postgres's own catalogs."""

from typing import Final

# What drivers, ORMs and psql read to learn the shape of a database. None holds a table's data,
# a password or another session's SQL.
STRUCTURE: Final = frozenset(
    """
    pg_aggregate pg_am pg_amop pg_amproc pg_attrdef pg_attribute pg_auth_members
    pg_available_extension_versions pg_available_extensions pg_cast pg_class pg_collation
    pg_constraint pg_conversion pg_database pg_default_acl pg_depend pg_description pg_enum
    pg_event_trigger pg_extension pg_foreign_data_wrapper pg_foreign_server pg_foreign_table
    pg_group pg_index pg_indexes pg_inherits pg_init_privs pg_language pg_largeobject_metadata
    pg_matviews pg_namespace pg_opclass pg_operator pg_opfamily pg_parameter_acl
    pg_partitioned_table pg_policies pg_policy pg_prepared_statements pg_proc pg_publication
    pg_publication_namespace pg_publication_rel pg_publication_tables pg_range pg_rewrite
    pg_roles pg_rules pg_seclabel pg_seclabels pg_sequence pg_sequences pg_settings pg_shdepend
    pg_shdescription pg_shseclabel pg_statistic_ext pg_subscription_rel pg_tables pg_tablespace
    pg_timezone_abbrevs pg_timezone_names pg_transform pg_trigger pg_ts_config pg_ts_config_map
    pg_ts_dict pg_ts_parser pg_ts_template pg_type pg_user pg_views pg_wait_events
    """.split()  # noqa: SIM905
)

# Tools list relations from these too. Beside the names, they hold only counters.
RELATION_COUNTERS: Final = frozenset(
    f"pg_{view}_{scope}_{relations}"
    for view, relations in (
        ("stat", "tables"),
        ("stat", "indexes"),
        ("statio", "tables"),
        ("statio", "indexes"),
        ("statio", "sequences"),
    )
    for scope in ("all", "sys", "user")
)

# These hold sample values from every table, so they would show what deny_tables hides.
SAMPLES: Final = frozenset(
    ("pg_statistic", "pg_statistic_ext_data", "pg_stats", "pg_stats_ext", "pg_stats_ext_exprs")
)


def describes_structure(schema: str, name: str) -> bool:
    if schema == "information_schema":
        return "user_mapping" not in name
    return schema in ("", "pg_catalog") and (name in STRUCTURE or name in RELATION_COUNTERS)


def holds_other_tables_data(schema: str, name: str) -> bool:
    if schema in ("", "pg_toast") and name.startswith("pg_toast_"):
        return True
    return schema in ("", "pg_catalog") and name in SAMPLES
