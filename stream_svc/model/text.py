"""Keeps text from input harmless wherever it is shown."""

# Long enough for a Kubernetes name or a communicator id, short enough for a label.
MAX_NAME_CHARS = 256
# Of a sentence that a producer writes for the report.
MAX_SENTENCE_CHARS = 400
# Of an exception's text. Its type and its place stand at the two ends.
MAX_ERROR_CHARS = 600


def printable(text: str) -> str:
    """One line with no control characters, so that input cannot drive a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def clipped(text: str, limit: int = MAX_NAME_CHARS) -> str:
    """At most `limit` characters of valid Unicode. File names that are not UTF-8 hold lone surrogates."""
    text = text.encode("utf-8", "replace").decode()
    return text if len(text) <= limit else text[: limit - 1] + "…"


def clipped_error(text: str) -> str:
    """On one line, and without its middle if it is long."""
    text, end = " ".join(clipped(text, len(text)).split()), MAX_ERROR_CHARS // 4
    return text if len(text) <= MAX_ERROR_CHARS else f"{text[: MAX_ERROR_CHARS - end - 1]}…{text[-end:]}"
