"""The objects that hold a session's state. None of them knows the `Context`."""
