"""The bench's agreement check, on vLLM's own model code with our stand-in launch."""

from types import SimpleNamespace

import pytest

from tests.dispatch.integrations.vllm import moe_workers  # before Triton and vLLM

# isort: split
from vllm.distributed import destroy_model_parallel
from vllm.model_executor.layers.attention import Attention

import dispatch
from tests.dispatch import stand_in
from tests.dispatch.integrations import checkpoints, moe_checkpoints
from tests.dispatch.integrations.rows import tune, tune_experts
from tests.dispatch.integrations.vllm import vllm_served_on_cpu
from tuner.engines import agreement
from tuner.engines.vllm_extension import STORE_VARIABLE, Extension
from tuner.engines.worker_tasks import run_task


class Scorer:
    """Steps a worker as vLLM's scheduler would."""

    def __init__(self, folder, monkeypatch):
        monkeypatch.setattr(Attention, "forward", Attention.forward)  # the worker replaces it
        self.worker = moe_workers.start(folder)

    def on_workers(self, task, *arguments):
        return [run_task(self.worker.get_model(), task, *arguments)]

    def score(self, prompts, tokens, _):
        asked = {"sampling_params": SimpleNamespace(prompt_logprobs=0)}
        new = [SimpleNamespace(req_id=at, prompt_token_ids=each, **asked) for at, each in enumerate(prompts)]
        counts, scores = dict(enumerate(map(len, prompts))), [[] for _ in prompts]
        for _ in range(tokens):
            step = SimpleNamespace(finished_req_ids=(), scheduled_new_reqs=new, num_scheduled_tokens=counts)
            self.worker.execute_model(step)
            output, new, counts = self.worker.output, [], dict.fromkeys(counts, 1)
            for at, found in output.prompt_logprobs_dict.items():
                scores[at] += zip(prompts[at][1:], found.logprobs[:, 0].tolist(), strict=True)
            for own, (token,), (logprob,) in zip(scores, output.sampled_token_ids, output.logprobs[1], strict=True):
                own.append((token, float(logprob)))
        return scores


@pytest.fixture(autouse=True)
def runner(monkeypatch):
    vllm_served_on_cpu.install(monkeypatch)
    destroy_model_parallel()  # only a model with experts gets their group


def few_probes(vocabulary):
    decode, _, _, short, _, long = agreement.make_probes(vocabulary, 200)
    return [decode._replace(batches=decode.batches[:16]), short._replace(batches=short.batches[::3]), long]


def verdicts(scorer, probes, baseline):
    return [each["agree"] for each in agreement.judge(probes, baseline, agreement.score(scorer, probes))["classes"]]


def stock_baseline(scorer, probes):
    scorer.on_workers("fill_randomly")
    dispatch.configure(disable=True)
    baseline = agreement.score_baseline(scorer, probes)
    assert not stand_in.launched
    dispatch.configure(disable=False)
    return baseline


@pytest.mark.parametrize("form", ["bf16", "row", "block"])
def test_our_kernels_agree_and_a_wrong_scale_does_not(tmp_path, monkeypatch, form):
    checkpoints.write(tmp_path, form)
    tune(checkpoints.weights_of(form), "vllm")
    scorer, probes = Scorer(tmp_path, monkeypatch), few_probes(checkpoints.VOCABULARY)
    baseline = stock_baseline(scorer, probes)
    assert verdicts(scorer, probes, baseline) == [True] * 3
    assert stand_in.launched
    scorer.on_workers("scale_output_projections", 2)
    assert verdicts(scorer, probes, baseline) == [False] * 3


def test_a_kernel_that_is_wrong_only_at_batch_1_is_caught(tmp_path, monkeypatch):
    checkpoints.write(tmp_path, "row")
    tune(checkpoints.weights_of("row"), "vllm")
    scorer, probes = Scorer(tmp_path, monkeypatch), few_probes(checkpoints.VOCABULARY)
    baseline = stock_baseline(scorer, probes)
    for layer in scorer.worker.get_model().model.layers:
        layer.mlp.register_forward_hook(lambda _, __, out: out * (2 if len(out) == 1 else 1))
    assert verdicts(scorer, probes, baseline) == [False, True, True]


@pytest.mark.parametrize("form", ["bf16", "block"])
def test_our_experts_agree_and_wrong_ones_do_not(tmp_path, monkeypatch, form):
    moe_checkpoints.write(tmp_path, form)
    tune_experts(moe_checkpoints.OPS[form], moe_checkpoints.N, moe_checkpoints.K, moe_checkpoints.ROUTING, "vllm")
    scorer, probes = (
        Scorer(tmp_path, monkeypatch),
        [agreement.Probe("8", [[list(range(at, at + 8))] for at in range(8)])],
    )
    baseline = stock_baseline(scorer, probes)
    assert verdicts(scorer, probes, baseline) == [True]
    own = stand_in.moe_fallback
    monkeypatch.setattr(stand_in, "moe_fallback", lambda x, layer, weights, ids: own(x, layer, weights, (ids + 1) % 4))
    assert verdicts(scorer, probes, baseline) == [False]


def test_a_servers_ranks_meet_in_a_file(monkeypatch):
    monkeypatch.setenv(STORE_VARIABLE, "/some/store")
    worker = Extension()
    worker.distributed_init_method = "tcp://127.0.0.1:5"
    assert worker.distributed_init_method == "file:///some/store"
