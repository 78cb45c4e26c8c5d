"""What a transaction did: the model, and how it is read from the server or guessed from text."""
