"""The one exception family of the project, and making outside text safe for its messages."""


class GemmDispatchError(Exception):
    """Base of every error that this project raises on purpose. Its message is meant for the user."""


class InputError(GemmDispatchError, ValueError):
    """An argument or a file cannot be used."""


class TableError(InputError):
    """A table is damaged, invalid or too new. The message names the file, the row and the cause."""


def printable(text: str) -> str:
    """With a space for each character that a terminal might obey."""
    return text if text.isprintable() else "".join(letter if letter.isprintable() else " " for letter in text)
