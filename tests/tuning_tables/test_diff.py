"""The differences between two tables."""

from dataclasses import replace

from tests.builders import row, table
from tuning_tables import TorchConfig
from tuning_tables.diff import diff_tables, header_changes


def test_a_diff_tells_change_from_noise():
    old = table(row(1, 8), row(9, 16), row(17, 32), row(33, 64), row(65, 128), row(129, 256))
    new = [row(1, 8), row(9, 16, speedup=1.27), row(17, 32, speedup=1.4), row(33, 64, speedup=1.1), row(257, None)]
    new.append(replace(row(65, 100), config=TorchConfig()))
    changes = [(str(change.bucket), change.kind) for change in diff_tables(old, table(*new))]
    assert changes == [
        ("9..16", "noise"),
        ("17..32", "faster"),
        ("33..64", "slower"),
        ("65..100", "unmeasured"),
        ("101..128", "removed"),
        ("129..256", "removed"),
        ("257..MAX_M", "added"),
    ]


def test_a_diff_sees_wildcards_as_the_shapes_that_they_serve():
    old = table(row(n=-1, k=-1), shapes=((512, 256), (1024, 256)), opt_in=True)
    new = table(row(), device="h200")
    assert [(change.key[1], change.kind) for change in diff_tables(old, new)] == [(1024, "removed")]
    assert header_changes(old, new) == [
        "device was h100-sxm, and is h200",
        "opt_in was True, and is False",
        "list of shapes was 512x256, 1024x256, and is empty",
    ]
