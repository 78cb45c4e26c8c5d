"""A LangGraph agent with a saver and a store. Arguments: the DSN, and the steps to take."""

import asyncio
import json
import operator
import sys
from typing import Annotated, TypedDict

import psycopg
from langchain_core.embeddings import DeterministicFakeEmbedding
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import START, StateGraph
from langgraph.store.postgres import PostgresStore

dsn, *steps = sys.argv[1:]
index = {"dims": 4, "embed": DeterministicFakeEmbedding(size=4)} if "vectors" in steps else None
seen = {}


class State(TypedDict):
    turns: Annotated[list, operator.add]


def graph(saver):
    builder = StateGraph(State).add_node("answer", lambda _: {"turns": ["answer"]})
    return builder.add_edge(START, "answer").compile(checkpointer=saver)


def thread(name):
    return {"configurable": {"thread_id": name}}


async def converse_async():
    async with AsyncPostgresSaver.from_conn_string(dsn) as saver:
        return await graph(saver).ainvoke({"turns": ["again"]}, thread("kept"))


with (
    PostgresSaver.from_conn_string(dsn) as saver,
    PostgresStore.from_conn_string(dsn, index=index, ttl={"default_ttl": 60}) as store,
):
    if "setup" in steps:
        saver.setup()
        store.setup()
    if "converse" in steps:
        for name in "kept", "dropped":
            graph(saver).invoke({"turns": ["ask"]}, thread(name))
        saver.delete_thread("dropped")
        with PostgresSaver.from_conn_string(dsn, pipeline=True) as piped:
            graph(piped).invoke({"turns": ["piped"]}, thread("kept"))
        seen["turns"] = asyncio.run(converse_async())["turns"]
        seen["threads"] = sorted({c.config["configurable"]["thread_id"] for c in saver.list(None)})
        for key in "likes", "likes", "stale":
            store.put(("user", "1"), key, {"text": "tea"})
        store.delete(("user", "1"), "stale")
        seen["got"] = [store.get(("user", "1"), "likes").value for _ in range(2)]
        seen["found"] = [item.key for item in store.search(("user",), query=index and "tea")]
        seen["namespaces"] = store.list_namespaces()
        store.sweep_ttl()
        try:
            saver.conn.execute("UPDATE customers SET credit = 0 WHERE id = 1")
        except psycopg.Error as error:
            seen["lone_write"] = error.diag.constraint_name
print(json.dumps(seen))
