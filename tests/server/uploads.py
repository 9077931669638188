"""The table, lookup and miss that the route tests share."""

from tuning_tables import codec

MINE = "/v1/tables/h100-sxm/mine"
ASKED = {"m": 8, "n": 512, "k": 256, "op": "fp8_row", "device": "h100"}
MISS = ASKED | {"count": 3}


def put(client, content, path=MINE, **options):
    return client.put(path, content=codec.dumps(content), **options)
