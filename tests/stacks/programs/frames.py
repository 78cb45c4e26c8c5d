"""pandas. Arguments: the DSN, and table:if_exists for each to_sql. Prints each one's result."""

import json
import sys

import pandas as pd
from sqlalchemy import create_engine

dsn, *writes = sys.argv[1:]
engine = create_engine(dsn.replace("postgresql:", "postgresql+psycopg:", 1))
results = []
for number, write in enumerate(writes):
    table, if_exists = write.split(":")
    frame = pd.read_sql("SELECT credit FROM customers WHERE id <= 2", engine) + number + 1
    try:
        frame.to_sql(table, engine, if_exists=if_exists, index=False)
        results.append(pd.read_sql_table(table, engine)["credit"].tolist())
    except Exception as error:
        results.append(str(error))
print(json.dumps(results))
