"""Storage in SQLite or PostgreSQL, behind one interface."""

from .database import Database
from .reports import ReportStore
from .switch import SwitchStore
from .tables import TableStore

__all__ = ["Database", "ReportStore", "SwitchStore", "TableStore"]
