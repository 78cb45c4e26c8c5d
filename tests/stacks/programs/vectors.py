"""LangChain's PGVector. Arguments: the DSN, and "setup" or "use"."""

import json
import sys

from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_postgres import PGVector

dsn, step = sys.argv[1:]
url = dsn.replace("postgresql:", "postgresql+psycopg:", 1)
embeddings = DeterministicFakeEmbedding(size=4)
store = PGVector(embeddings, connection=url, collection_name=step, create_extension=False)
found = []
if step == "use":
    texts = ["tea", "coffee", "cocoa"]
    for _ in range(2):
        store.add_texts(texts, [{"size": len(text)} for text in texts], ids=texts)
    store.delete(["cocoa"])
    found += store.similarity_search("tea", k=1)
    found += store.similarity_search("tea", filter={"size": {"$gt": 4}})
print(json.dumps([document.page_content for document in found]))
