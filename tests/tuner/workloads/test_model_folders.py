"""Model folders as people have them, and models whose layers differ from one another."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.tuner.workloads.model_configs import saved
from tuner.workloads import from_model
from tuning_tables import InputError

SHARDS = [f"model-0000{at}-of-00003.safetensors" for at in (1, 2, 3)]
RIGHT = {"o": 3, "head": 1}
STEP = {"model_type": "step3p5", "architectures": ["Step3p5ForCausalLM"], "head_dim": 64, "num_attention_groups": 2}
STEP |= {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"], "moe_layers_enum": "1,2"}
STEP |= {"attention_other_setting": {"attention_type": "sliding_attention", "num_attention_heads": 12}}
STEP |= {"moe_num_experts": 8, "moe_top_k": 2, "moe_intermediate_size": 96, "share_expert_dim": 160}
STEP |= {"swiglu_limits": [0, 0, 7], "swiglu_limits_shared": [0, 16, 16], "use_head_wise_attn_gate": True}


def write(path, layers=(0, 1, 2), name="model.layers.{}.self_attn.o_proj.weight"):
    save_file({name.format(at): torch.zeros(256, 256, dtype=torch.bfloat16) for at in layers}, path)


def write_index(folder, files):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(files))}))


def counts(folder):
    return {each.label: each.count for each in from_model(str(folder)).shapes}


@pytest.fixture
def folder(tmp_path):
    """A model that only its tensors describe, in three files."""
    saved(tmp_path, model_type="own")
    for at, name in enumerate(SHARDS):
        write(tmp_path / name, [at])
    return tmp_path


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    "other", ["consolidated", "consolidated-00001-of-00002", "adapter_model", "draft", "model-00001-of-00005"]
)
def test_only_one_copy_of_the_weights_counts(folder, other, indexed):
    write(folder / f"{other}.safetensors", name="layers.{}.attention.wo.weight")
    (folder / f"._{SHARDS[0]}").write_bytes(b"\0\5\26\7" * 9)
    (folder / "old.safetensors").mkdir()
    if indexed:
        write_index(folder, SHARDS)
    assert counts(folder) == RIGHT


def test_an_index_chooses_among_files_of_any_name(folder):
    write(folder / "layers.safetensors", name="model.layers.{}.mlp.down_proj.weight")
    write_index(folder, ["layers.safetensors"])
    assert counts(folder) == {"down": 3, "head": 1}


def test_an_index_of_files_that_were_replaced_is_passed_over(folder):
    write_index(folder, ["model-00001-of-00001.safetensors"])
    assert counts(folder) == RIGHT


@pytest.mark.parametrize(
    ("indexed", "cause"), [(False, "only 2 of 3 files"), (True, f"{SHARDS[1]}, which .* is missing")]
)
def test_an_incomplete_download_is_named_unless_another_copy_is_whole(folder, indexed, cause):
    (folder / SHARDS[1]).unlink()
    if indexed:
        write_index(folder, SHARDS)
    with pytest.raises(InputError, match=f"download is incomplete: {cause}"):
        counts(folder)
    write(folder / "consolidated.safetensors", name="layers.{}.attention.wo.weight")
    assert counts(folder) == RIGHT


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda whole: whole[:-9], "download is incomplete"), (lambda _: b"version https://git-lfs.github.com/", "LFS")],
)
def test_a_file_without_its_tensors_is_named(folder, spoil, cause):
    (folder / SHARDS[2]).write_bytes(spoil((folder / SHARDS[2]).read_bytes()))
    with pytest.raises(InputError, match=f"{SHARDS[2]} .*{cause}"):
        counts(folder)


def test_layers_with_no_tensors_are_pointed_out(tmp_path):
    write(tmp_path / "part.safetensors", [0])
    assert "only 1 of the 3 layers" in from_model(saved(tmp_path, model_type="own")).notes[1]


def test_a_download_of_only_the_json_files_is_guessed_from_its_config(tmp_path):
    write_index(tmp_path, SHARDS)
    assert "a guess" in from_model(saved(tmp_path, model_type="own")).notes[0]


def test_a_folder_of_the_hubs_cache_stands_for_its_main_revision(tmp_path):
    model = tmp_path / "models--me--tiny"
    for part in ("snapshots/abc", "refs"):
        (model / part).mkdir(parents=True)
    (model / "refs/main").write_text("abc")
    saved(model / "snapshots/abc")
    assert from_model(str(model)).name == "tiny"


@pytest.mark.parametrize(
    ("name", "advice"), [("adapter_config.json", "--lora"), ("q4.gguf", "GGUF"), ("params.json", "format")]
)
def test_a_folder_of_something_else_says_what_it_is(tmp_path, name, advice):
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=f"has no config.json; .*{advice}"):
        counts(tmp_path)


@pytest.mark.parametrize(
    "config",
    [{"decoder_layers": 200_000}, {"encoder_layers": 2001}, {"vision_config": {"depth": 10**9}}, {"depths": [2, 9999]}],
)
def test_too_many_layers_are_refused_under_any_key(tmp_path, monkeypatch, config):
    monkeypatch.setattr("tuner.workloads.checkpoints._from_transformers", None)
    with pytest.raises(InputError, match="more layers than the limit of 2000"):
        from_model(saved(tmp_path, model_type="bart", **config))


def test_building_a_model_stops_at_the_limit_on_modules(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.workloads.checkpoints._MAX_MODULES", 20)
    with pytest.raises(InputError, match="more modules than the limit of 20"):
        from_model(saved(tmp_path, model_type="granite"))
    assert len(torch.nn.Sequential(*(torch.nn.ReLU() for _ in range(30)))) == 30


def test_steps_layers_have_their_own_heads_and_clamps(tmp_path):
    shapes = from_model(saved(tmp_path, vocab_size=1088, **STEP), engine="vllm").shapes
    assert {(each.label, each.n, each.k, each.count) for each in shapes if not each.is_one_expert} == {
        *(("qkv", 768, 256, 1), ("o", 256, 512, 1), ("attention gate", 8, 256, 1)),
        *(("qkv", 1024, 256, 2), ("o", 256, 768, 2), ("attention gate", 12, 256, 2)),
        *(("gate_up", 1408, 256, 1), ("down", 256, 704, 1), ("router", 8, 256, 2), ("head", 1088, 256, 1)),
        *(("shared expert gate_up", 320, 256, 2), ("shared expert down", 256, 160, 2), ("experts", 96, 256, 1)),
    }
    with pytest.raises(InputError, match="--tp 8 does not divide the 12 attention heads"):
        from_model(saved(tmp_path, **STEP), tp=8)


def test_tensors_give_each_layer_its_own_heads(tmp_path):
    tensors = {}
    for at, (heads, kv_heads) in enumerate([(8, 2), (8, 4), (12, 1)]):
        sizes = {"q": (32 * heads, 256), "k": (32 * kv_heads, 256), "v": (32 * kv_heads, 256), "o": (256, 32 * heads)}
        tensors |= {f"model.layers.{at}.self_attn.{name}_proj.weight": torch.zeros(sizes[name]) for name in sizes}
    save_file(tensors, tmp_path / "model.safetensors")
    shapes = from_model(saved(tmp_path, model_type="own"), tp=4).shapes
    assert {each.n: each.count for each in shapes if each.label == "qkv"} == {32 * (2 + 2): 2, 32 * (3 + 2): 1}


def test_a_guess_is_not_made_where_head_counts_differ(tmp_path):
    with pytest.raises(InputError, match="swa_num_key_value_heads shows that it is no plain decoder"):
        from_model(saved(tmp_path, model_type="own", swa_num_key_value_heads=4))
