"""SQLite or PostgreSQL, behind one set of calls."""

from .database import Database
from .reports import ReportStore
from .tables import TableStore

__all__ = ["Database", "ReportStore", "TableStore"]
