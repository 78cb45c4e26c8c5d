"""The approver's side of requests: reading, deciding and showing them, and the stop switch."""
