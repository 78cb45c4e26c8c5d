"""Follows masks through SELECT: they may be selected, and tokens may also be grouped."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final

from pgguard.sql.masking import items, references
from pgguard.sql.masking.references import Job
from pgguard.sql.masking.scopes import UNKNOWN, Item, Scope, Value, first_hidden, require_positions
from pgguard.sql.masking.searches import rewrite_search
from pgguard.sql.masking.tables import quote
from pgguard.sql.masking.text import Span
from pgguard.sql.parser import Node, unwrap, words

STORED: Final = "stored: the agent has only its mask"
_COMPUTED: Final = "used in a condition, a function or a cast"
_GROUPED: Final = "grouped or made distinct"
_ROW_FUNCTIONS: Final = frozenset(("row_to_json", "to_json", "to_jsonb", "json_agg", "jsonb_agg"))
_NAMED_BY_KEYWORD: Final = {
    "CaseExpr": "case",
    "CoalesceExpr": "coalesce",
    "A_ArrayExpr": "array",
    "RowExpr": "row",
}
_UNNAMED: Final = "?column?"


class Queries:
    def __init__(self, job: Job, write: Callable[["Queries", Node, Scope], list[Value]]) -> None:
        self.job = job
        self._write = write

    def query(self, wrapped: Node, outer: Scope) -> list[Value]:
        """The columns that a SELECT returns, or a write's RETURNING."""
        if "SelectStmt" in wrapped:
            return self._select(wrapped["SelectStmt"], outer)
        return self._write(self, wrapped, outer)

    def forbid(self, node: Any, scope: Scope, use: str = _COMPUTED) -> None:
        """Any part of a tree in which no mask may stand."""
        if isinstance(node, list):
            for each in node:
                self.forbid(each, scope, use)
        elif not isinstance(node, dict) or "A_Const" in node:
            return
        elif reference := node.get("ColumnRef"):
            found = references.resolve(self.job, reference, scope)
            if hidden := first_hidden(found.values if isinstance(found, Item) else [found]):
                raise hidden.refuse(use, reference["location"])
        elif node.get("subLinkType") == "EXISTS_SUBLINK":
            self.query(node["subselect"], scope)
        elif "SelectStmt" in node:
            if hidden := first_hidden(self.query(node, scope)):
                raise hidden.refuse(use)
        else:
            self.forbid(list(node.values()), scope, use)

    def condition(self, wrapped: Node | None, scope: Scope) -> None:
        """A WHERE or an ON, which keeps a row only when it is true."""
        node_type, node = unwrap(wrapped or {})
        if node_type == "BoolExpr" and node["boolop"] != "NOT_EXPR":
            for each in node["args"]:
                self.condition(each, scope)
        elif node_type != "A_Expr" or not rewrite_search(self.job, node, scope):
            self.forbid(wrapped, scope)

    def with_clause(self, statement: Node, outer: Scope) -> Scope:
        clause = statement.get("withClause", {})
        scope = Scope(outer)
        ctes = [each["CommonTableExpr"] for each in clause.get("ctes", [])]
        if clause.get("recursive"):
            scope.ctes = {cte["ctename"]: [UNKNOWN] for cte in ctes}
        for cte in ctes:
            name = cte["ctename"]
            body = cte["ctequery"].get("SelectStmt", {})
            if clause.get("recursive") and "larg" in body:
                values = self._recursive(cte, body, scope)
            else:
                values = self.query(cte["ctequery"], scope)
            values = items.renamed(self.job, values, cte.get("aliascolnames", []))
            hidden = first_hidden(values)
            is_early = clause.get("recursive") and _mentions(ctes[: ctes.index(cte)], name)
            if "search_clause" in cte or "cycle_clause" in cte or is_early:
                if hidden:
                    raise hidden.refuse("followed through this recursive query")
                values = [*values, UNKNOWN]
            scope.ctes[name] = values
        return scope

    def _recursive(self, cte: Node, body: Node, outer: Scope) -> list[Value]:
        scope = self.with_clause(body, outer)
        first = self._select(body["larg"], scope)
        outer.ctes[cte["ctename"]] = items.renamed(self.job, first, cte.get("aliascolnames", []))
        values = self._set_operation(body, first, scope)
        for was, now in zip(first, values, strict=False):
            if now.hidden and (was.hidden is None or was.hidden.family != now.hidden.family):
                raise now.hidden.refuse("followed through this recursive query")
        return values

    def from_clause(self, clause: list[Node], scope: Scope, locking: Sequence[Node] = ()) -> None:
        for each in clause:
            scope.items.append(self._item(each, scope, locking))

    def _item(self, wrapped: Node, scope: Scope, locking: Sequence[Node]) -> Item:
        """`scope` holds the items that a LATERAL one may use."""
        job = self.job
        node_type, node = unwrap(wrapped)
        alias = node.get("alias", {})
        if node_type == "RangeVar":
            cte = None if "schemaname" in node else scope.cte(node["relname"])
            if cte is not None:
                return items.derived(job, cte, alias, node["relname"])
            item = items.table_item(job, node)
            if item.relation is not None and _is_locked(item.name, locking):
                item.relation.is_locked = item.relation.reads_latest = True
            return item
        if node_type == "RangeSubselect":
            seen = scope if node.get("lateral") else Scope(scope.outer)
            item = items.derived(job, self.query(node["subquery"], seen), alias)
            if _is_locked(item.name, locking) and (hidden := first_hidden(item.values)):
                raise hidden.refuse("locked through a subquery; put FOR UPDATE inside it")
            return item
        if node_type == "RangeTableSample":
            self.forbid([node["args"], node.get("repeatable")], scope)
            return self._item(node["relation"], scope, locking)
        if node_type == "JoinExpr":
            left = self._item(node["larg"], scope, locking)
            right = self._item(node["rarg"], Scope(scope.outer, [*scope.items, left]), locking)
            join = items.joined(job, node, left, right)
            self.condition(node.get("quals"), Scope(scope.outer, [join]))
            return items.under_alias(job, join, alias) if alias else join
        self.forbid(node, scope)
        calls = node.get("functions", [])
        name = _name_of(calls[0]["List"]["items"][0]) if calls else ""
        return items.derived(job, [UNKNOWN], alias, name)

    def _select(self, node: Node, outer: Scope) -> list[Value]:
        outer = self.with_clause(node, outer)
        if "larg" in node:
            return self._set_operation(node, self._select(node["larg"], outer), outer)
        scope = Scope(outer)
        if rows := node.get("valuesLists"):
            self.forbid(rows, scope)
            values = [Value(f"column{n + 1}") for n in range(len(rows[0]["List"]["items"]))]
            scope.items.append(Item("", values))
        else:
            self.from_clause(node.get("fromClause", []), scope, node.get("lockingClause", []))
            values = self.targets(node.get("targetList", []), scope, node)
        self.condition(node.get("whereClause"), scope)
        self.forbid([node.get("havingClause"), node.get("windowClause")], scope)
        self._group([self._key(e, values, scope, True) for e in node.get("groupClause", [])])
        distinct = node.get("distinctClause", [])
        self._group(values if distinct == [{}] else [self._key(e, values, scope) for e in distinct])
        self._order(node, values, scope)
        if "intoClause" in node and (hidden := first_hidden(values)):
            raise hidden.refuse(STORED)
        return values

    def _set_operation(self, node: Node, left: list[Value], scope: Scope) -> list[Value]:
        right = self._select(node["rarg"], scope)
        require_positions(left + right)
        compares = node["op"] != "SETOP_UNION" or not node.get("all")
        values = [Value(each.name) for each in left]
        for index, pair in enumerate(zip(left, right, strict=False)):
            if hidden := first_hidden(pair):
                families = {each.hidden.family if each.hidden else "" for each in pair}
                family = families.pop() if len(families) == 1 else ""
                if compares and not family:
                    raise hidden.refuse("compared by a set operation; UNION ALL compares nothing")
                values[index] = Value(pair[0].name, replace(hidden, family=family))
        first = node
        while "larg" in first:
            first = first["larg"]
        if "intoClause" in first and (hidden := first_hidden(values)):
            raise hidden.refuse(STORED)
        self._order(node, values, Scope(scope, [Item("", values)]))
        return values

    def targets(self, targets: list[Node], scope: Scope, select: Node | None = None) -> list[Value]:
        text = self.job.text
        values: list[Value] = []
        for target in (each["ResTarget"] for each in targets):
            reference = target["val"].get("ColumnRef")
            if reference and references.is_star(reference):
                columns, sql = references.expand_star(self.job, reference, scope)
                values += columns
                if sql and select and reference["location"] < 0:
                    self._spell_out_table(select, sql)
                elif sql:
                    text.replace(self._extent(target, reference), sql)
                continue
            if reference:
                value, is_replaced = references.show(self.job, reference, scope)
                if is_replaced and "name" not in target:
                    extent = self._extent(target, reference)
                    text.replace(extent, extent, f" AS {quote(value.name)} ")
            else:
                value = self._selected(target["val"], scope)
            values.append(replace(value, name=target.get("name", value.name)))
        return values

    def _extent(self, target: Node, reference: Node) -> Span:
        text = self.job.text
        past = text.past_name(text.at(reference["location"]))
        return text.balanced(text.at(target["location"]), past)

    def _spell_out_table(self, select: Node, columns: str) -> None:
        text = self.job.text
        keyword = text.at(select["fromClause"][0]["RangeVar"]["location"]) - 1
        while text.word(keyword) in (b"only", b"("):
            keyword -= 1
        text.replace(text.span(keyword, keyword + 1), f"SELECT {columns} FROM ")

    def _selected(self, wrapped: Node, scope: Scope) -> Value:
        node_type, node = unwrap(wrapped)
        if node.get("subLinkType") == "EXPR_SUBLINK":
            values = self.query(node["subselect"], scope)
            return Value((values and values[0].name) or _UNNAMED, first_hidden(values))
        name = _name_of(wrapped)
        if node_type == "FuncCall" and name in _ROW_FUNCTIONS and not node.get("agg_distinct"):
            row, *others = node.get("args", [{}])
            reference = row.get("ColumnRef")
            is_builtin = words(node["funcname"])[:-1] in ([], ["pg_catalog"])
            if is_builtin and reference:
                if isinstance(references.resolve(self.job, reference, scope), Item):
                    self.forbid({**node, "args": others}, scope)
                    return Value(name, references.show(self.job, reference, scope)[0].hidden)
        self.forbid(wrapped, scope)
        is_expanded = node_type == "A_Indirection" and "A_Star" in node["indirection"][-1]
        return UNKNOWN if is_expanded else Value(name)

    def _output(self, wrapped: Node, values: list[Value]) -> Value | None:
        """The result column that a number or a bare name stands for."""
        node_type, node = unwrap(wrapped)
        if node_type == "A_Const" and "ival" in node:
            self.job.reads_numbers = True
            require_positions(values)
            position = node["ival"].get("ival", 0)
            return values[position - 1] if 0 < position <= len(values) else UNKNOWN
        if node_type == "ColumnRef" and len(node["fields"]) == 1:
            found = [each for each in values if [each.name] == words(node["fields"])]
            return next((each for each in found if each.hidden), found[0] if found else None)
        return None

    def _key(self, key: Node, values: list[Value], scope: Scope, groups: bool = False) -> Value:
        """An entry of DISTINCT ON, or of GROUP BY, where a table's column goes before an alias."""
        reference = key.get("ColumnRef")
        output = self._output(key, values)
        if groups and reference and output is not None:
            inputs = scope.values()
            if any(each.name == output.name for each in inputs):
                output = None
            elif output.hidden and UNKNOWN in inputs:
                raise output.hidden.refuse(f"{_GROUPED} by its alias here")
        if output is not None:
            return output
        if reference:
            return references.show(self.job, reference, scope)[0]
        if groups and (inner := key.get("GroupingSet", key.get("RowExpr"))) is not None:
            for each in inner.get("content", inner.get("args", [])):
                self._group([self._key(each, values, scope, True)])
        else:
            self.forbid(key, scope)
        return UNKNOWN

    def _group(self, keys: list[Value]) -> None:
        """Beside its row's key, any mask divides the rows as the real value would."""
        for each in keys:
            if each.hidden and not each.hidden.family:
                relation = each.relation
                beside = {k.column.name for k in keys if k.column and k.relation is relation}
                if not (relation and relation.table.key and beside >= set(relation.table.key)):
                    raise each.hidden.refuse(_GROUPED)

    def _order(self, node: Node, values: list[Value], scope: Scope) -> None:
        for each in node.get("sortClause", []):
            key = each["SortBy"]["node"]
            output = self._output(key, values)
            if output is None:
                self.forbid(key, scope, "sorted by")
            elif output.hidden:
                raise output.hidden.refuse("sorted by", unwrap(key)[1].get("location", -1))
        self.forbid([node.get("limitOffset"), node.get("limitCount")], scope)


def _is_locked(name: str, locking: Sequence[Node]) -> bool:
    listed = [each["LockingClause"].get("lockedRels") for each in locking]
    return any(not each or _mentions(each, name) for each in listed)


def _mentions(node: Any, table: str) -> bool:
    if isinstance(node, dict):
        return node.get("relname") == table or _mentions(list(node.values()), table)
    return isinstance(node, list) and any(_mentions(each, table) for each in node)


def _name_of(wrapped: Node) -> str:
    """The name that Postgres gives a result column which has no alias."""
    node_type, node = unwrap(wrapped)
    if names := words(node.get("fields") or node.get("funcname") or node.get("indirection") or []):
        return names[-1]
    inner = (
        _name_of(node.get("defresult" if node_type == "CaseExpr" else "arg", {}))
        if node
        else _UNNAMED
    )
    if node_type not in ("TypeCast", "CollateClause", "A_Indirection", "CaseExpr"):
        inner = _UNNAMED
    if inner == _UNNAMED and node_type == "TypeCast":
        return words(node["typeName"]["names"])[-1]
    return _NAMED_BY_KEYWORD.get(node_type, _UNNAMED) if inner == _UNNAMED else inner
