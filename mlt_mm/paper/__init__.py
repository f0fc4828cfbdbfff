"""The paper's tables: the reported values, our parameter and FLOP counts, and runs that reproduce a row."""

from .table_specs import PUBLISHED, SCRATCH, TABLES, Row, Table, find_tables

__all__ = ["PUBLISHED", "SCRATCH", "TABLES", "Row", "Table", "find_tables"]
