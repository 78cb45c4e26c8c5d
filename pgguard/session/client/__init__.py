"""The client's side: its messages, its names, and both protocols."""
