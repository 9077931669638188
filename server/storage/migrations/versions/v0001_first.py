"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _create(name: str, key: dict[str, Any], **columns: Any) -> sa.Table:
    keys = (sa.Column(title, kind, primary_key=True, autoincrement=False) for title, kind in key.items())
    return op.create_table(name, *keys, *(sa.Column(title, kind, nullable=False) for title, kind in columns.items()))


def upgrade() -> None:
    counters = _create("counters", {"name": sa.Text}, value=sa.BigInteger)
    op.bulk_insert(counters, [{"name": name, "value": 0} for name in ("tables", "reports")])
    table = {"device": sa.Text, "name": sa.Text}
    facts = {"digest": sa.Text, "rows": sa.Integer, "opt_in": sa.Boolean, "shipped": sa.Boolean, "created": sa.Double}
    _create("revisions", table | {"revision": sa.Integer}, **facts, content=sa.LargeBinary)
    _create("channels", table | {"channel": sa.Text}, trail=sa.JSON)
    _create("misses", {"key": sa.Text}, miss=sa.JSON, last_seen=sa.Double)
    _create("hosts", {"id": sa.Text}, sequence=sa.BigInteger, state=sa.JSON, last_seen=sa.Double)
    _create("totals", {"outcome": sa.Text, "device": sa.Text, "op": sa.Text}, calls=sa.Double)
