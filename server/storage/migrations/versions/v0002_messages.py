"""Revisions get a message and a publisher, and channels say when they last moved."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for name in ("message", "publisher"):
        op.add_column("revisions", sa.Column(name, sa.Text, nullable=False, server_default=""))
    op.add_column("channels", sa.Column("generation", sa.BigInteger))
    op.execute("UPDATE channels SET generation = 0")
    op.create_index("ix_channels_generation", "channels", ["generation"])
    op.execute("INSERT INTO counters SELECT 'names', count(*) FROM (SELECT DISTINCT device, name FROM channels) AS t")
