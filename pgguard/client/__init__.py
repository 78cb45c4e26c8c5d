"""A typed client of the proxy: it sends a job as one transaction, and says what became of it.

    client = Client("postgresql://agent@127.0.0.1:6433/shop")
    refund = Statement("UPDATE accounts SET balance = balance + $1", (Parameter(b"25"),))
    answer = client.commit(Job((refund,), key="refund-8841"))

It blocks and handles no signal, so an event loop calls it in a thread.
"""
