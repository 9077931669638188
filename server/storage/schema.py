"""The database's tables as they are now. A change here needs a migration, and a test holds the two together."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, LargeBinary, MetaData, Table, Text, false

metadata = MetaData()

counters = Table(
    "counters", metadata, Column("name", Text, primary_key=True), Column("value", BigInteger, nullable=False)
)

revisions = Table(
    "revisions",
    metadata,
    Column("device", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("revision", Integer, primary_key=True, autoincrement=False),
    Column("digest", Text, nullable=False),
    Column("rows", Integer, nullable=False),
    Column("opt_in", Boolean, nullable=False),
    Column("shipped", Boolean, nullable=False),
    Column("created", Double, nullable=False),
    Column("content", LargeBinary, nullable=False),  # the stored JSON, compressed by zlib
    Column("message", Text, nullable=False, server_default=""),
    Column("publisher", Text, nullable=False, server_default=""),
    Column("base", Integer),  # the shipped revision that it was made from, or 0; null if schema 0002 stored it
    Column("upgrade", Boolean, nullable=False, server_default=false()),
)

channels = Table(
    "channels",
    metadata,
    Column("device", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("channel", Text, primary_key=True),
    Column("trail", JSON, nullable=False),  # the revisions that it has pointed at, the present one last
    Column("generation", BigInteger, index=True),  # of its last move; null if a replica of schema 0001 made that
)

misses = Table(
    "misses",
    metadata,
    Column("key", Text, primary_key=True),
    Column("miss", JSON, nullable=False),
    Column("last_seen", Double, nullable=False),
)

hosts = Table(
    "hosts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("sequence", BigInteger, nullable=False),
    Column("state", JSON, nullable=False),
    Column("last_seen", Double, nullable=False),
)

totals = Table(  # what schema 0002 counted, and what its replicas still count during an upgrade
    "totals",
    metadata,
    Column("outcome", Text, primary_key=True),
    Column("device", Text, primary_key=True),
    Column("op", Text, primary_key=True),
    Column("calls", Double, nullable=False),
)

traffic = Table(
    "traffic",
    metadata,
    *(Column(label, Text, primary_key=True) for label in ("model", "engine", "channel", "device", "op")),
    *(Column(count, Double, nullable=False) for count in ("hits", "misses", "saved_seconds")),
)

switch_changes = Table(
    "switch_changes",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("on", Boolean, nullable=False),
    Column("message", Text, nullable=False),
    Column("publisher", Text, nullable=False),
    Column("changed", Double, nullable=False),
)
