"""The agreement check of two vLLM ranks with the plugin, against one stock rank. It runs on one GPU, or on the CPU.

The stock side has one rank because two that share a GPU wait a time slice in each all-reduce, which is slow.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from dispatch.backends import best_guess
from tests.builders import H100, row, table
from tests.dispatch.integrations import checkpoints, moe_checkpoints
from tests.dispatch.integrations.swept_keys import planned_keys
from tuner.engines import agreement
from tuner.engines.base import Setup
from tuner.engines.process import EngineProcess
from tuning_tables import Op, Problem, merge_table
from tuning_tables.families import Adapters
from tuning_tables.files import user_tables_dir

CONTEXT, STEP_TOKENS = 256, 512
ADAPTERS = Adapters(2, 16)


class Case(NamedTuple):
    """A model, the way that vLLM runs it, and a fused call that the ranks must make."""

    form: str
    fused: str
    experts: str | None = None
    """"tp" splits each expert between the ranks, and "ep" gives each rank half of the experts."""
    lora: bool = False
    compiled: bool = True
    all_reduce: str = "nccl"


CASES = {
    "dense": Case("row", "product+silu+quantise"),
    "block": Case("block", "product+silu+quantise"),
    "uncompiled": Case("row", "product+silu+quantise", compiled=False),
    "experts-tp": Case("bf16", "add+norm", experts="tp"),
    "experts-ep": Case("block", "add+norm", experts="ep"),
    "lora": Case("row", "product+adapters", lora=True),
    "custom": Case("row", "product+silu+quantise", all_reduce="custom"),
    "flashinfer": Case("row", "product+silu+quantise", all_reduce="flashinfer"),
}


class Ranks:
    """The ranks of one engine as an `agreement.Scorer`. Each has its own scheduler, so all get every call."""

    def __init__(self, processes, pool):
        self.processes, self.pool = processes, pool

    def call(self, *arguments):
        return list(self.pool.map(lambda each: each.call(*arguments), self.processes))

    def score(self, *arguments):
        first, second = self.call("score", *arguments)
        assert first == second, "the ranks have other log-probabilities"
        return first

    def on_workers(self, *arguments):
        return [result for (result,) in self.call("on_workers", *arguments)]


def check(case, folder, module):
    """Start the engines that `module` makes, and assert that they agree and that both ranks ran our kernels alike."""
    began, vocabulary = time.monotonic(), write_model(case, model := folder / "model")
    write_rows(case, model)
    setup = Setup(model, True, 1, vocabulary, (64,), 0, 4096, ADAPTERS if case.lora else None, context=CONTEXT)
    probes = few_probes(vocabulary)

    def tell(text):
        print(f"[{time.monotonic() - began:.0f} s] {text}", flush=True)

    with ThreadPoolExecutor() as pool, ExitStack() as stack:

        def launch(rank):
            own = setup._replace(tp=1 if rank is None else 2, flags=(json.dumps([rank, case]),))
            log = folder / ("stock.log" if rank is None else f"rank-{rank}.log")
            return stack.enter_context(closing(EngineProcess(module, own, plugin=rank is not None, log=log)))

        stock, ranks = launch(None), Ranks([launch(0), launch(1)], pool)
        stock.wait_until_started()
        baseline = agreement.score_baseline(stock, probes)
        tell("the stock engine has scored")
        for started in as_completed([pool.submit(each.wait_until_started) for each in ranks.processes]):
            started.result()
        tell("the ranks have started")
        all_reduces = ranks.call("all_reduce")
        if case.all_reduce == "flashinfer" and all_reduces == ["nccl"] * 2:
            pytest.skip(f"FlashInfer cannot set up its all-reduce here, as {folder}/rank-0.log says")
        verdict = agreement.judge(probes, baseline, agreement.score(ranks, probes))
        reports, rows = ranks.on_workers("report"), ranks.call("rows_and_misses")
        for each in verdict["classes"]:
            tell("{steps}: {positions} positions, RMS {rms}, rounding's {rounding_rms}".format_map(each))
        tell(f"fused calls: {reports[0].get('fused')}")
        ranks.on_workers("scale_output_projections", 2)
        last = agreement.Baseline(*(each[-1:] for each in baseline))
        planted = agreement.judge(probes[-1:], last, agreement.score(ranks, probes[-1:]))
    assert (verdict["agree"], planted["agree"]) == (True, False)
    assert all_reduces == [case.all_reduce] * 2
    assert (reports[0], rows[0]) == (reports[1], rows[1])
    (used, misses), report = rows[0], reports[0]
    assert (misses, any("chained=1" in each for each in used)) == ([], True)
    assert any(name.startswith(case.fused) for name in report["fused"])
    assert report["expert_layers_hit"] == bool(case.experts)


def few_probes(vocabulary):
    """Return about 90 steps of the bench's probes. Each class has 200 positions or more, so that its RMS is steady."""
    one, sixteen, many, short, medium, _ = agreement.make_probes(vocabulary, CONTEXT)
    few = one._replace(name="decode at batch 1 and 16", batches=[*one.batches[:8], *sixteen.batches[:6]])
    parts = ((many, slice(2)), (short, slice(0, None, 2)), (medium, slice(0, None, 3)))
    return [few, *(probe._replace(batches=probe.batches[part]) for probe, part in parts)]


def write_model(case, folder):
    """Write the case's checkpoint, and return the size of its vocabulary."""
    (moe_checkpoints if case.experts else checkpoints).write(folder, case.form)
    stored = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    stored["lm_head.weight"] /= 16  # for logits of a usual size
    embedding, experts = stored["model.embed_tokens.weight"], moe_checkpoints.ROUTING.experts
    if case.experts:
        # A near tie in a router could send a token to another expert, which would swamp the differences of rounding.
        # So the router reads a few features that only the embedding writes, and those are far apart.
        embedding[:, :experts] = torch.rand(len(embedding), experts).argsort(1)
        stored["model.layers.0.self_attn.o_proj.weight"][:experts] = 0
        stored[f"{moe_checkpoints.BLOCK}.gate.weight"].copy_(torch.eye(experts, moe_checkpoints.K))
    save_file(stored, folder / "model.safetensors")
    return len(embedding)


def write_rows(case, folder):
    """Give each key that a sweep plans for two ranks a row for few tokens and one for many, with untuned configs."""
    options = {"engine": "vllm", "tp": 2, "ep": 2 if case.experts == "ep" else None}
    keys = planned_keys(folder, fusion=True, **options)
    options |= {"loras": ADAPTERS.loras, "lora_rank": ADAPTERS.lora_rank} if case.lora else {}
    keys |= {key for key in planned_keys(folder, **options) if not Op(key.op).family.takes("chained")}
    race = {f"vllm/{kernel}": 20.0 for kernel in ("cutlass", "deep_gemm", "torch", "triton")}
    rows = (
        row(m_min, m, key.n, key.k, key.op, best_guess(Problem.of(key, m), H100), dims=key.dims, rivals_us=race)
        for key in keys
        for m_min, m in ((1, 16), (17, STEP_TOKENS))
    )
    merge_table(table(*rows), user_tables_dir())
