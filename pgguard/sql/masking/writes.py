"""Follows masks through INSERT, UPDATE, DELETE and MERGE."""

from pgguard.sql.masking import insertions, items
from pgguard.sql.masking.assignments import rewrite_assignments
from pgguard.sql.masking.queries import STORED, Queries
from pgguard.sql.masking.scopes import Item, Scope, Value, first_hidden
from pgguard.sql.parser import Node, unwrap


def rewrite_write(queries: Queries, wrapped: Node, outer: Scope) -> list[Value]:
    """Gives the columns of its RETURNING."""
    node_type, node = unwrap(wrapped)
    outer = queries.with_clause(node, outer)
    target = items.table_item(queries.job, node["relation"])
    relation = target.relation
    if relation is not None:
        relation.is_locked = True
    scope = Scope(outer, [target])
    if node_type == "InsertStmt":
        _insert(queries, node, target, outer)
    elif node_type == "MergeStmt":
        scope = _merge(queries, node, target, outer)
    else:
        others = Scope(outer)
        queries.from_clause(node.get("fromClause") or node.get("usingClause", []), others)
        scope.items += others.items
        queries.condition(node.get("whereClause"), scope)
        rewrite_assignments(queries, node.get("targetList", []), relation, scope)
    if relation is not None:
        relation.reads_latest = node_type != "DeleteStmt"
    values = queries.targets(node.get("returningClause", {}).get("exprs", []), scope)
    if node_type == "MergeStmt" and (hidden := first_hidden(values)):
        raise hidden.refuse("returned by MERGE")
    return values


def _insert(queries: Queries, node: Node, target: Item, outer: Scope) -> None:
    job, relation = queries.job, target.relation
    if source := node.get("selectStmt"):
        if rows := source["SelectStmt"].get("valuesLists"):
            outer_of_rows = queries.with_clause(source["SelectStmt"], outer)
            queries.forbid(rows, outer_of_rows, STORED)
            values = [Value("?column?")] * len(rows[0]["List"]["items"])
        else:
            values = queries.query(source, outer)
        if hidden := first_hidden(values):
            raise hidden.refuse(STORED)
        if relation and (
            columns := insertions.columns_to_check(job, relation, node.get("cols", []))
        ):
            insertions.check_source(job.text, node, relation, columns, values)
    if conflict := node.get("onConflictClause"):
        if relation is not None:
            relation.reads_latest = True  # the row in the way may be newer than the snapshot
        infer = conflict.get("infer", {})
        names = [each["IndexElem"].get("name") for each in infer.get("indexElems", [])]
        if hidden := first_hidden(each for each in target.values if each.name in names):
            raise hidden.refuse("the target of ON CONFLICT", infer["location"])
        queries.forbid(infer, Scope(outer, [target]))
        scope = Scope(outer, [target, items.derived(job, target.values, {}, "excluded")])
        rewrite_assignments(queries, conflict.get("targetList", []), relation, scope)
        queries.condition(conflict.get("whereClause"), scope)


def _merge(queries: Queries, node: Node, target: Item, outer: Scope) -> Scope:
    job, relation = queries.job, target.relation
    source = Scope(outer)
    queries.from_clause([node["sourceRelation"]], source)
    both = Scope(outer, [*source.items, target])
    queries.forbid(node["joinCondition"], both)
    seen = {"MERGE_WHEN_MATCHED": both, "MERGE_WHEN_NOT_MATCHED_BY_TARGET": source}
    for clause in (each["MergeWhenClause"] for each in node["mergeWhenClauses"]):
        scope = seen.get(clause["matchKind"]) or Scope(outer, [target])
        queries.forbid(clause.get("condition"), scope)
        listed = clause.get("targetList", [])
        if clause["commandType"] == "CMD_UPDATE":
            rewrite_assignments(queries, listed, relation, scope)
        elif "values" in clause:
            queries.forbid(clause["values"], scope, STORED)
            if relation and (columns := insertions.columns_to_check(job, relation, listed)):
                insertions.check_merged(job.text, relation, columns, listed)
    return both
