"""Revisions say which shipped revision they were made from, and whether the server made them for an upgrade."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("revisions", sa.Column("base", sa.Integer))
    op.add_column("revisions", sa.Column("upgrade", sa.Boolean, nullable=False, server_default=sa.false()))
