"""The project's one family of exceptions, and a helper that makes outside text safe to print."""


class GemmDispatchError(Exception):
    """Base of every error that this project raises on purpose. Its message is meant for the user."""


class InputError(GemmDispatchError, ValueError):
    """An argument or a file cannot be used."""


class TableError(InputError):
    """A table is damaged, invalid or too new. The message names the file, the row and the cause."""


def printable(text: str) -> str:
    """Return the text with a space in place of each character that a terminal might obey."""
    return text if text.isprintable() else "".join(letter if letter.isprintable() else " " for letter in text)
