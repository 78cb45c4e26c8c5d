"""Lists the tables, describes one and runs each query, with the tools of LangChain's toolkit."""

import json
import sys

from langchain_community.agent_toolkits import SQLDatabaseToolkit
from langchain_community.utilities import SQLDatabase
from langchain_core.language_models import FakeListLLM

url, table, *queries = sys.argv[1:]
toolkit = SQLDatabaseToolkit(db=SQLDatabase.from_uri(url), llm=FakeListLLM(responses=[]))
tools = {tool.name: tool for tool in toolkit.get_tools()}
calls = [("sql_db_list_tables", ""), ("sql_db_schema", table)]
calls += [("sql_db_query", query) for query in queries]
print(json.dumps([tools[name].invoke(text) for name, text in calls]))
