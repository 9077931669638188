"""Storing the switch that turns gemm-dispatch off for the whole fleet."""

import time

import sqlalchemy as sa

from ..schemas import Switch, SwitchChange
from .database import Database
from .schema import switch_changes


class SwitchStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self) -> Switch:
        """Return the switch as it was last set. It starts on."""
        with self._database.engine.connect() as connection:
            last = connection.execute(switch_changes.select().order_by(switch_changes.c.number.desc()).limit(1)).first()
        return Switch.model_validate(dict(last._mapping) if last else {"on": True})

    def set(self, change: SwitchChange) -> None:
        with self._database.writing("tables") as connection:
            number = 1 + (connection.scalar(sa.select(sa.func.max(switch_changes.c.number))) or 0)
            connection.execute(switch_changes.insert().values(number=number, changed=time.time(), **dict(change)))
