"""The server's side: the connection's state, the replies that are due, and pgguard's statements."""
