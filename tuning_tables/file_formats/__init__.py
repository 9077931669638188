"""Tables in other file formats: MAX's Mojo, CSV, Parquet, and the engines' MoE config files."""

from .convert import EXPORT_FORMATS, export_table, import_tables
from .mojo import max_can_express
from .results import Exported, Imported, LeftOut

__all__ = ["EXPORT_FORMATS", "Exported", "Imported", "LeftOut", "export_table", "import_tables", "max_can_express"]
