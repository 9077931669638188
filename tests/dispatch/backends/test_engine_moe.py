"""`replaced`, which hands an engine its config by setting names in its modules."""

from itertools import permutations
from types import ModuleType

import pytest

from dispatch.backends.engine_moe.engine import replaced


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_overlapping_uses_end_in_any_order_and_leave_the_module_as_it_was(order):
    module = ModuleType("engine")
    module.config = "own"
    before, uses = dict(vars(module)), {at: replaced(module, config=at, added=at) for at in range(3)}
    for use in uses.values():
        use.__enter__()
    for at in order:
        assert module.config == module.added == max(uses)
        uses.pop(at).__exit__(None, None, None)
    assert vars(module) == before


def test_an_error_restores_the_value_that_the_name_had_at_the_start():
    module = ModuleType("engine")
    for own in ("first", "second"):
        module.config = own
        with pytest.raises(ZeroDivisionError), replaced(module, config=0):
            module.config /= module.config
        assert module.config == own
