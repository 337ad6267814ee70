"""Keeps text from input harmless wherever it is shown."""

# Long enough for a Kubernetes name or a communicator id, short enough for a label.
MAX_NAME_CHARS = 256
# Of a sentence that a producer writes for the report.
MAX_SENTENCE_CHARS = 400


def printable(text: str) -> str:
    """One line with no control characters, so that input cannot drive a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def clipped(text: str, limit: int = MAX_NAME_CHARS) -> str:
    """At most `limit` characters of valid Unicode. File names that are not UTF-8 hold lone surrogates."""
    text = text.encode("utf-8", "replace").decode()
    return text if len(text) <= limit else text[: limit - 1] + "…"
