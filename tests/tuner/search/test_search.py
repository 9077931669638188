"""The search and the range check, on a made-up GPU."""

import json
from itertools import pairwise

import optuna
import pytest

from dispatch.backends import Call, get_backend
from tests.builders import H100, sm90
from tests.tuner.synthetic import ENVIRONMENT, SyntheticMeasurer, true_us, usual_torch_us
from tuner.measure import Outcome, Status
from tuner.measure.measurer import MeasureError
from tuner.search.bucket import tune_bucket
from tuner.search.range_check import RangeProbe, guarded_spans, probe_down
from tuner.search.sampler import ModelSampler, PoolSampler
from tuner.search.scope import Scope
from tuner.search.studies import open_studies
from tuner.search.trial_run import run_trials
from tuner.search.weight_search import History, WeightSearch
from tuner.sweep.job_runner import published_configs
from tuning_tables import STANDARD_BUCKETS, Bucket, Op, Problem, TorchConfig, WeightKey
from tuning_tables.file_formats.mojo import max_can_express
from tuning_tables.keys import CHAINED

SM90 = Scope(("sm90",))
WEIGHT = WeightKey(Op.FP8_ROW, 4096, 4096)
PROBLEM = Problem(Op.FP8_ROW, 128, 4096, 4096)


@pytest.fixture
def search():
    studies = open_studies(ENVIRONMENT, "test")
    return lambda measurer, scope=SM90: WeightSearch(measurer, studies, scope, History())


def searched(sampler_for, problem):
    measurer = SyntheticMeasurer()
    sampler = sampler_for(SM90.pool(measurer, problem))
    outcomes = run_trials(optuna.create_study(sampler=sampler), measurer, problem, 24)
    assert len({outcome.config for outcome in outcomes}) == 24
    return min(outcome.time_us for outcome in outcomes) / min(true_us(problem, config) for config in sampler.pool)


def test_the_model_learns_what_the_estimate_lacks_and_beats_chance():
    problems = [PROBLEM._replace(m=m, n=n) for m in (8, 64, 256) for n in (2560, 7168)]
    ours, chance = ([searched(kind, problem) for problem in problems] for kind in (ModelSampler, PoolSampler))
    assert max(ours) < 1.02
    assert sum(ours) < sum(chance)


def test_a_search_starts_from_maxs_row_and_its_neighbours_winners(search):
    judge = search(measurer := SyntheticMeasurer())
    first = judge.tune(PROBLEM, 12, published_configs(PROBLEM))
    assert measurer.raced[0][1] == published_configs(PROBLEM)[0]
    measurer.raced.clear()
    judge.tune(PROBLEM._replace(m=120), 12)
    assert measurer.raced[0][1] == first.winner.config
    assert not any(config.illegal_reason(PROBLEM.op, H100, 4096, 4096) for _, config, _ in measurer.raced)


def test_a_failed_config_is_recorded_and_never_wins(search):
    judge = search(SyntheticMeasurer(status=lambda _, config: Status.WRONG if config.swap_operands else Status.OK))
    choice = judge.tune(PROBLEM._replace(k=16384, n=1024), 24)
    trials = judge.studies.of(128).trials
    assert not choice.winner.config.swap_operands
    assert {trial.state.name for trial in trials} == {"COMPLETE", "FAIL"}
    assert all(
        trial.params["tile_m"] == trial.user_attrs["outcome"]["config"]["block_tile_shape"][0] for trial in trials
    )


@pytest.mark.parametrize(("margin", "is_torch"), [(1.002, True), (1.05, False)])
def test_a_win_within_the_noise_goes_to_torch(search, margin, is_torch):
    best = min(true_us(PROBLEM, each.config) for each in SM90.pool(SyntheticMeasurer(), PROBLEM))
    choice = search(SyntheticMeasurer(lambda _: best * margin)).tune(PROBLEM, 40)
    assert isinstance(choice.winner.config, TorchConfig) == is_torch


@pytest.mark.parametrize(
    ("op", "dims", "margin", "backend"),
    [
        (Op.FP8_ROW_FAST, (CHAINED,), 0.995, "sm90"),
        (Op.FP8_ROW_FAST, (CHAINED,), 0.97, "torch"),
        (Op.FP8_ROW_FAST, (), 0.995, "torch"),
        (Op.BF16, (CHAINED,), 0.995, "torch"),
    ],
)
def test_a_chained_fp8_row_keeps_our_kernel_in_a_tie_with_torch(search, op, dims, margin, backend):
    top = Problem(op, 640, 4096, 4096, dims)
    best_us = min(true_us(top, each.config) for each in SM90.pool(SyntheticMeasurer(), top))
    spans = tune_bucket(search(SyntheticMeasurer(lambda _: best_us * margin)), top.weight, Bucket(630, 640), 40)
    assert {span.outcome.config.backend for span in spans} == {backend}


def test_a_kernel_that_the_table_has_wins_a_close_race(search):
    problem = PROBLEM._replace(m=8, n=28672)
    judge = search(SyntheticMeasurer())

    def kernel(outcome):
        return get_backend("sm90").build_key(outcome.config, Call.contiguous(problem), H100)

    best, *others = judge.tune(problem, 60).finalists
    runner_up = next(each for each in others if kernel(each) != kernel(best))
    judge.history.kernels.add(kernel(runner_up))
    assert kernel(judge.tune(problem, 60).winner) == kernel(runner_up)


@pytest.mark.parametrize("bucket", [STANDARD_BUCKETS[0], Bucket(513, 1024), STANDARD_BUCKETS[-1], Bucket(20000, None)])
def test_a_buckets_rows_cover_it_exactly(search, bucket):
    spans = tune_bucket(search(SyntheticMeasurer()), WEIGHT, bucket, 12)
    assert (spans[0].bucket.m_min, spans[-1].bucket.m) == bucket
    assert all(low.bucket.m + 1 == high.bucket.m_min for low, high in pairwise(spans))
    assert all(span.bucket.holds(span.m) for span in spans)


def test_a_boundary_is_added_where_it_pays(search):
    low, *_, high = tune_bucket(search(SyntheticMeasurer()), WEIGHT, Bucket(513, 1024), 12)
    problem = PROBLEM._replace(m=low.m)
    assert true_us(problem, low.outcome.config) < 0.9 * true_us(problem, high.outcome.config)


def test_the_low_end_goes_to_torch_where_it_loses(search):
    measurer = SyntheticMeasurer(lambda problem: 1 if problem.m <= 3 else usual_torch_us(problem))
    spans = tune_bucket(search(measurer), WEIGHT, Bucket(1, 8), 12)
    assert [(span.bucket, span.outcome.config.backend) for span in spans] == [((1, 3), "torch"), ((4, 8), "sm90")]


def bucket_with_dips(search, dips, status=lambda *_: Status.OK):
    """Torch is 2% slower than the best config, except at these M."""
    top = Problem.of(WEIGHT, 640)
    best_us = min(true_us(top, each.config) for each in SM90.pool(SyntheticMeasurer(), top))
    measurer = SyntheticMeasurer(lambda problem: best_us * (0.7 if problem.m in dips else 1.02), status)
    return tune_bucket(search(measurer), WEIGHT, Bucket(513, 640), 40)


@pytest.mark.parametrize(
    ("dips", "expected"),
    [({560}, [(560, 574)]), (range(545, 560), [(545, 559)]), (range(625, 640), [(625, 639)])],
)
def test_an_m_that_suits_torch_inside_a_row_goes_to_torch_be_it_round_or_not(search, dips, expected):
    spans = bucket_with_dips(search, dips)
    assert [span.bucket for span in spans if span.outcome.config == TorchConfig()] == expected
    assert {span.outcome.rounds for span in spans} == {20}


def test_the_m_between_a_win_and_a_loss_to_torch_go_to_torch_whatever_the_engines_did():
    ours, torch = (Outcome(config, Status.OK, 1.0, 1.0) for config in (sm90(), TorchConfig()))
    probes = [
        RangeProbe(512, ours, torch, frozenset({"torch"})),
        RangeProbe(400, ours, torch, frozenset({"vllm", "sglang"})),
    ]
    assert [span.bucket for span in guarded_spans(Bucket(257, 512), probes)] == [(512, 512), (257, 511)]


def test_a_config_that_is_wrong_once_gets_no_second_try_at_that_m(search):
    faults = iter([Status.WRONG])
    spans = bucket_with_dips(search, (), lambda problem, _: next(faults, Status.OK) if problem.m == 639 else Status.OK)
    assert [(span.m, span.outcome.rounds) for span in spans if span.outcome.config == TorchConfig()] == [(639, 20)]


@pytest.mark.parametrize(("lead", "ours"), [(1.02, [(640, 640)]), (1.2, [(513, 640)])])
def test_a_sweep_that_is_short_of_time_leaves_a_thin_lead_to_torch_unprobed(search, lead, ours):
    top, best = Problem.of(WEIGHT, 640), sm90(128, 128)
    measurer = SyntheticMeasurer(lambda problem: lead * true_us(top, best))
    (outcome,) = measurer.race(top, [best], 20)
    spans = guarded_spans(Bucket(513, 640), probe_down(measurer, measurer.race, Bucket(513, 640), top, outcome, bool))
    assert [span.bucket for span in spans if span.outcome.config == best] == ours
    assert any(config == best and problem.m < 640 for problem, config, _ in measurer.raced) == (lead == 1.2)


@pytest.mark.parametrize(("vllm_lead", "is_probed"), [(0.9, False), (1.01, True)])
def test_short_of_time_a_chained_row_is_still_probed_wherever_an_engine_would_use_it(vllm_lead, is_probed):
    top, best = Problem(Op.FP8_ROW_FAST, 640, 4096, 4096, (CHAINED,)), sm90(128, 128)
    measurer = SyntheticMeasurer(lambda problem: 2 * true_us(top, best))
    measurer.vllm_us = lambda problem: vllm_lead * true_us(top, best)
    (outcome,) = measurer.race(top, [best], 20)
    assert (len(list(probe_down(measurer, measurer.race, Bucket(513, 640), top, outcome, bool))) > 4) == is_probed


def test_a_wide_margin_needs_few_probes(search):
    measurer = SyntheticMeasurer(lambda problem: 100 * problem.m)
    spans = tune_bucket(search(measurer), WEIGHT, Bucket(513, 1024), 12)
    probed = {problem.m for problem, _, rounds in measurer.raced if rounds == 6}
    assert probed == {m for span in spans for m in (span.bucket.m_min, span.m - 1)}


def test_batch_invariant_rows_sum_alike_even_where_torch_is_faster(search):
    judge = search(SyntheticMeasurer(lambda _: 1), Scope(("sm90",), batch_invariant=True))
    spans = [
        span
        for bucket in STANDARD_BUCKETS[::3]
        for span in tune_bucket(judge, WeightKey(Op.BF16, 512, 8192), bucket, 6)
    ]
    assert {span.outcome.config.summation_order() for span in spans} == {("sm90", 1, 1, None)}


def test_a_max_compatible_sweep_tries_only_what_max_can_express(search):
    measurer = SyntheticMeasurer()
    for m in (8, 2048):
        search(measurer, Scope(("sm90",), max_compatible=True)).tune(PROBLEM._replace(m=m), 12)
    tried = {config for _, config, _ in measurer.raced} - {TorchConfig()}
    assert len(tried) == 24
    assert all(map(max_can_express, tried))


def test_with_torch_ruled_out_and_nothing_right_it_is_an_error(search):
    judge = search(SyntheticMeasurer(status=lambda *_: Status.WRONG), Scope(("sm90",), batch_invariant=True))
    with pytest.raises(MeasureError, match=r"no config.*planted"):
        judge.tune(PROBLEM, 4)


def test_the_journal_is_optunas_own_and_survives_a_torn_line(private_home):
    WeightSearch(SyntheticMeasurer(), open_studies(ENVIRONMENT, "test"), SM90, History()).tune(PROBLEM, 5)
    (path,) = private_home.rglob("test.log")
    path.write_bytes(path.read_bytes() + json.dumps({"op_code": 4}).encode())
    WeightSearch(measurer := SyntheticMeasurer(), open_studies(ENVIRONMENT, "test"), SM90, History()).tune(PROBLEM, 7)
    assert sum(rounds < 20 for *_, rounds in measurer.raced) == 2
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(path)))
    assert sorted(summary.n_trials for summary in optuna.get_all_study_summaries(storage)) == [0, 7]


def test_an_m_with_nothing_to_try_leaves_the_incumbent_in_place(search):
    judge = search(SyntheticMeasurer(), Scope((), batch_invariant=True))
    assert judge.improve_on(PROBLEM, 4, TorchConfig()) is None
