"""The one exception family of the project."""


class GemmDispatchError(Exception):
    """Base of every error that this project raises on purpose. Its message is meant for the user."""


class InputError(GemmDispatchError, ValueError):
    """An argument or a file cannot be used."""


class TableError(InputError):
    """A table is damaged, invalid or too new. The message names the file, the row and the cause."""
