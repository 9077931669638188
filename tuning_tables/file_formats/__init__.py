"""Tables in other file formats: MAX's Mojo, CSV, Parquet, and the engines' MoE config files."""

from .convert import export_table, import_tables

__all__ = ["export_table", "import_tables"]
