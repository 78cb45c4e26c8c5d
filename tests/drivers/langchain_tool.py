"""Gives each argument after the URL to LangChain's SQL tool, and prints its answers as JSON."""

import json
import sys

from langchain_community.tools.sql_database.tool import QuerySQLDatabaseTool
from langchain_community.utilities.sql_database import SQLDatabase

url, *calls = sys.argv[1:]
tool = QuerySQLDatabaseTool(db=SQLDatabase.from_uri(url))
print(json.dumps([tool.invoke(sql) for sql in calls]))
