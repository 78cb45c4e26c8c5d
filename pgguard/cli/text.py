"""Text for a terminal."""


def printable(text: str) -> str:
    """Names and values are an agent's, and must not steer the terminal."""
    return "".join([each if each.isprintable() else repr(each)[1:-1] for each in text])
