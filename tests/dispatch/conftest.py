import pytest

import dispatch
from dispatch.backends import BACKEND_NAMES, get_backend
from dispatch.cuda import driver
from tests.builders import row, table
from tuning_tables import Op, Problem, merge_table
from tuning_tables.files import user_tables_dir


@pytest.fixture
def tuned():
    """Gives a weight two rows for this card, split at M=64, with the best guesses of its own backend."""

    def install(op, n=512, k=256, *, configs=None, invariant=False):
        card = driver.gpu(0)
        backends = [get_backend(name) for name in BACKEND_NAMES]
        own = next(each for each in backends if each.preferred_on(card.limits) and not each.space_needs_gpu())
        spaces = [own.space(Problem(Op(op), m, n, k), card.limits) for m in (64, 2048)]
        if not all(spaces):
            pytest.skip(f"this card has no kernel for {op}")
        guesses = (space[0].config for space in spaces)
        small, large = configs or [each.model_copy(update={"splits": 1}) for each in guesses]
        rows = row(1, 64, n, k, op, small, invariant=invariant), row(65, None, n, k, op, large, invariant=invariant)
        merge_table(table(*rows, device=card.slug, limits=card.limits), user_tables_dir())
        dispatch.reload()
        return small, large

    return install
