"""The facts of statements that move the transaction or change the session."""

from typing import Final

from pgguard.sql import settings
from pgguard.sql.copying import replace
from pgguard.sql.facts import Control, Kind, Naming, SetConfig, Setting, Statement
from pgguard.sql.keys import KEY_SETTING, MISPLACED_KEY, key_problem, with_key
from pgguard.sql.parser import Node, options

_CONTROLS: Final = {
    "BEGIN": ("BEGIN", Control.BEGIN),
    "START": ("START TRANSACTION", Control.BEGIN),
    "COMMIT": ("COMMIT", Control.COMMIT),
    "ROLLBACK": ("ROLLBACK", Control.ROLLBACK),
    "SAVEPOINT": ("SAVEPOINT", Control.SAVEPOINT),
    "RELEASE": ("RELEASE", Control.RELEASE),
    "ROLLBACK_TO": ("ROLLBACK TO", Control.ROLLBACK_TO),
    "PREPARE": ("PREPARE TRANSACTION", Control.PREPARE_TRANSACTION),
    "COMMIT_PREPARED": ("COMMIT PREPARED", Control.NONE),
    "ROLLBACK_PREPARED": ("ROLLBACK PREPARED", Control.NONE),
}


def describe_transaction(statement: Statement, node: Node) -> Statement:
    command, control = _CONTROLS[node["kind"].removeprefix("TRANS_STMT_")]
    two_phase = control in (Control.NONE, Control.PREPARE_TRANSACTION)
    modes = node.get("options", [])
    return replace(
        statement,
        kind=Kind.ADMIN if two_phase else Kind.TRANSACTION,
        command=command,
        control=control,
        two_phase=two_phase,
        standalone=control is Control.NONE,
        chain="chain" in node,
        modes=settings.modes_as_sql(modes),
        escapes_read_only="READ WRITE" if settings.asks_read_write(modes) else "",
        name=node.get("savepoint_name", ""),
    )


def describe_session(statement: Statement, node_type: str, node: Node) -> Statement:
    if node_type == "VariableSetStmt":
        return _describe_set(statement, node)
    if node_type == "ConstraintsSetStmt":
        return replace(statement, inert=True, setting=Setting.LOCAL)
    if node_type == "DeallocateStmt":
        naming = Naming.DEALLOCATE if "name" in node else Naming.DEALLOCATE_ALL
        return replace(statement, naming=naming, name=node.get("name", ""))
    if node_type == "ClosePortalStmt":
        return replace(statement, name=node.get("portalname", ""))
    if node_type == "DiscardStmt":
        everything = node["target"] == "DISCARD_ALL"
        return replace(
            statement,
            command=node["target"].replace("_", " "),
            setting=Setting.LASTING,
            standalone=everything,
            changes_dialect=everything,
            settings=(settings.ALL,) if everything else (),
            naming=Naming.DEALLOCATE_ALL if everything else Naming.NONE,
        )
    return replace(statement, inert=True)  # LISTEN and UNLISTEN


def _describe_set(statement: Statement, node: Node) -> Statement:
    form: str = node["kind"]
    name: str = node.get("name", "").lower()
    arguments: list[Node] = node.get("args", [])
    command = "RESET" if form.startswith("VAR_RESET") else "SET"
    statement = replace(statement, command=command, inert=True)
    if name == KEY_SETTING:
        return _describe_key(statement, node)
    local = "is_local" in node
    if form == "VAR_SET_MULTI":
        local = local or name.startswith("transaction")
        lifts = name != "transaction snapshot" and settings.asks_read_write(arguments)
        escape = "READ WRITE" if lifts else ""
        names = _modes_set(name, arguments)
    else:
        lifts = settings.lifts_read_only(name, settings.argument(arguments, 0))
        escape = f"{command} {name}" if lifts else ""
        names = (settings.ALL,) if form == "VAR_RESET_ALL" else settings.affected_by(name)
    sets_path = name == settings.SEARCH_PATH and form == "VAR_SET_VALUE"
    paths = (settings.as_search_path(arguments),) if sets_path else ()
    value = paths[0] if paths else settings.argument(arguments, 0)
    return replace(
        statement,
        set_to=(SetConfig(name, value),) if form == "VAR_SET_VALUE" else (),
        setting=Setting.LOCAL if local else Setting.LASTING,
        escapes_read_only=escape,
        changes_dialect=any(settings.is_dialect(each) for each in names),
        settings=names,
        search_paths=paths,
    )


def _modes_set(form: str, modes: list[Node]) -> tuple[str, ...]:
    if form == "transaction snapshot":
        return ()
    prefix = "" if form == "transaction" else "default_"
    return tuple([prefix + name for name in options(modes)])


def _describe_key(statement: Statement, node: Node) -> Statement:
    values: list[Node] = node.get("args", [])
    if "is_local" not in node or len(values) != 1 or "sval" not in values[0].get("A_Const", {}):
        return with_key(statement, "", "", MISPLACED_KEY)
    key = settings.argument(values, 0) or ""
    return with_key(statement, key, "", key_problem(key))
