"""The check that an engine's outputs agree with the plugin and without it."""

import math

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tuner.engines.agreement import Baseline, Probe, judge, make_probes, score
from tuner.engines.base import EngineError, Setup
from tuner.engines.model_setup import tokenize
from tuner.engines.weights import flip_last_embedding_bits
from tuning_tables import InputError

STOCK = [(1, -1.0), (2, -2.0), (3, -3.0)]


def judged(ours, first=0):
    rerounded = [(token, logprob - 0.1) for token, logprob in STOCK]
    return judge([Probe("probe", [], 1, first)], Baseline([[STOCK]], [[rerounded]]), [[ours]])["classes"][0]


@pytest.mark.parametrize(("shift", "agree"), [(0, True), (0.14, True), (0.16, False), (math.nan, False)])
def test_the_bound_is_one_and_a_half_times_the_measured_rounding(shift, agree):
    assert judged([(token, logprob + shift) for token, logprob in STOCK])["agree"] is agree


def test_a_reply_is_compared_up_to_its_first_other_token():
    found = judged([(1, -1.0), (9, -2.05), (3, -50.0)])
    assert (found["positions"], found["worst"], found["agree"]) == (2, pytest.approx(0.05), True)


def test_nothing_to_compare_and_a_null_are_no_agreement():
    assert not judged([(9, -1.0), (2, -2.0), (3, -3.0)], first=1)["agree"]
    assert not judged([(1, None), (2, -2.0), (3, -3.0)])["agree"]


def test_an_engine_that_leaves_out_positions_is_an_error():
    engine = type("Engine", (), {"score": lambda *_: [STOCK]})()
    with pytest.raises(EngineError, match="left out"):
        score(engine, [Probe("probe", [[[1, 2, 3, 4]]])])


def test_flipping_the_embedding_moves_each_value_one_step_and_is_undone():
    layer = type("VocabParallelEmbedding", (torch.nn.Embedding,), {})(50, 16, dtype=torch.bfloat16)
    before = layer.weight.detach().clone()
    flip_last_embedding_bits(layer)
    assert ((layer.weight.view(torch.int16) - before.view(torch.int16)).abs() == 1).all()
    flip_last_embedding_bits(layer)
    assert torch.equal(layer.weight, before)


def test_probes_are_pieces_of_the_text(tmp_path):
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    setup, path = Setup(tmp_path, True, 1, 3, (), 0, 1), tmp_path / "text.txt"
    path.write_text("a b " * 1000, encoding="utf-8-sig")
    prompts = [
        each for probe in make_probes(3, 512, tokenize(setup, path)) for batch in probe.batches for each in batch
    ]
    assert ({tuple(each[:2]) for each in prompts}, max(map(len, prompts))) == ({(1, 2), (2, 1)}, 504)
    for content, cause in ((b"a b", "has 2 tokens"), (b"\xff\xfea", "not UTF-8")):
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            tokenize(setup, path)
