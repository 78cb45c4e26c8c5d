"""The shell around the sessions: sockets, TLS, login, timers, backpressure and signals."""
