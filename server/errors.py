"""The error that a route raises to refuse a request."""

from tuning_tables import GemmDispatchError


class RefusalError(GemmDispatchError):
    """A refused request, with the HTTP status and headers of its answer."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}
