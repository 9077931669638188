"""Revisions say which shipped one they were made from, calls are counted by model, and the fleet gets a switch."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("revisions", sa.Column("base", sa.Integer))
    op.add_column("revisions", sa.Column("upgrade", sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_table(
        "traffic",
        *(sa.Column(label, sa.Text, primary_key=True) for label in ("model", "engine", "channel", "device", "op")),
        *(sa.Column(count, sa.Double, nullable=False) for count in ("hits", "misses", "saved_seconds")),
    )
    op.create_table(
        "switch_changes",
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("on", sa.Boolean, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("message", "publisher")),
        sa.Column("changed", sa.Double, nullable=False),
    )
