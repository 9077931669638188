"""Refusals, each with its HTTP status."""

from tuning_tables import GemmDispatchError


class RefusalError(GemmDispatchError):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}
