"""The comparison of experts that `tuner bench --engine` makes, in either engine."""

import dispatch
from dispatch.integrations import coverage
from tests.dispatch import stand_in
from tests.dispatch.integrations.engine_kernels import engine_calls
from tests.dispatch.integrations.moe_checkpoints import expert_counts
from tuner.engines.experts import MOST_ERROR, error


def check_it_passes_our_kernel_and_not_a_wrong_one(outputs, model, monkeypatch):
    ours = outputs(model, [3, 8])
    assert (expert_counts(coverage.report()), engine_calls()) == ([(2, 0)], 0)
    own = stand_in.plain_moe
    monkeypatch.setattr(stand_in, "plain_moe", lambda x, layer, weights, ids: own(x, layer, weights, (ids + 1) % 4))
    wrong = outputs(model, [3, 8])
    dispatch.configure(disable=True)
    theirs = outputs(model, [3, 8])
    assert engine_calls() == 2
    assert max(map(error, theirs, ours)) < MOST_ERROR / 2
    assert min(map(error, theirs, wrong)) > MOST_ERROR
