"""Finds the column that each of a statement's parameters is written to, or compared with."""

from typing import Any, Final

from pgguard.sql.parser import Node, UnreadableError, parse, unwrap

MAX_LENGTH: Final = 64 * 1024


def column_names(sql: str) -> dict[int, str]:
    """By the parameter's number. One with several columns has them all."""
    found: dict[int, list[str]] = {}
    if len(sql) <= MAX_LENGTH and "$" in sql:
        try:
            _walk(parse(sql, deep=False), "", found)
        except (UnreadableError, RecursionError, ValueError):
            return {}
    return {number: ", ".join(dict.fromkeys(names)) for number, names in found.items()}


def _walk(tree: Any, column: str, found: dict[int, list[str]]) -> None:
    if isinstance(tree, list):
        for each in tree:
            _walk(each, column, found)
    elif isinstance(tree, dict):
        if column and "ParamRef" in tree:
            found.setdefault(tree["ParamRef"].get("number", 0), []).append(column)
        for name, child in tree.items():
            if name == "InsertStmt":
                _insert(child, found)
            elif name == "ResTarget":
                _walk(_own_value(child), child.get("name", ""), found)
            elif name == "A_Expr":
                compared = _column(child.get("lexpr")) or _column(child.get("rexpr"))
                _walk(child, column or compared, found)
            elif name == "CaseWhen":
                _walk(child["expr"], "", found)
                _walk(child["result"], column, found)
            elif name == "RangeSubselect":
                aliases = child.get("alias", {}).get("colnames", [])
                _rows(child["subquery"], [each["String"]["sval"] for each in aliases], found)
            else:
                _walk(child, "" if name == "SelectStmt" else column, found)


def _own_value(target: Node) -> Any:
    """Of SET (a, b) = ($1, $2), each target holds the whole row."""
    node_type, node = unwrap(target.get("val", {}))
    if node_type != "MultiAssignRef":
        return target.get("val")
    return node["source"].get("RowExpr", {}).get("args", [])[node["colno"] - 1 : node["colno"]]


def _insert(insert: Node, found: dict[int, list[str]]) -> None:
    names = [each["ResTarget"]["name"] for each in insert.get("cols", [])]
    source = insert.get("selectStmt", {})
    select = source.get("SelectStmt", {})
    # As SQLAlchemy writes it: SELECT p0, p1 FROM (VALUES ...) AS v (p0, p1).
    targets = [_column(each["ResTarget"].get("val")) for each in select.get("targetList", [])]
    renamed = dict(zip(targets, names, strict=False))
    inner: dict[int, list[str]] = {}
    _rows(source, names, inner)
    for number, columns in inner.items():
        found.setdefault(number, []).extend(renamed.get(each, each) for each in columns)
    _walk({name: child for name, child in insert.items() if name != "selectStmt"}, "", found)


def _rows(query: Node, names: list[str], found: dict[int, list[str]]) -> None:
    select = dict(query.get("SelectStmt", {}))
    rows = [each["List"]["items"] for each in select.pop("valuesLists", [])]
    rows.append([each["ResTarget"].get("val") for each in select.pop("targetList", [])])
    for row in rows:
        for value, name in zip(row, names, strict=False):
            _walk(value, name, found)
    _walk(select, "", found)


def _column(expression: Node | None) -> str:
    node_type, node = unwrap(expression or {})
    if node_type == "TypeCast":
        return _column(node["arg"])
    if node_type != "ColumnRef":
        return ""
    return str(node["fields"][-1].get("String", {}).get("sval", ""))
