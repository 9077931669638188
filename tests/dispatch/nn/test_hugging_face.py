import peft
import pytest
import torch
import transformers

import dispatch
from dispatch.nn import Fp8Linear
from tests.dispatch.models import TOKENS, build
from tuning_tables import InputError


def error(model, expected):
    return ((model(TOKENS).logits.float() - expected.float()).norm() / expected.float().norm()).item()


def quantised(model):
    return {name for name, layer in model.named_modules() if isinstance(layer, Fp8Linear)}


@pytest.mark.parametrize("form", ["fp8", "fp8_block", "mxfp8", "mxfp4", "int4"])
@pytest.mark.parametrize("part", ["", "model.layers"])
def test_a_saved_model_loads_again_without_us(tmp_path, form, part):
    model = build()
    dispatch.patch(model.get_submodule(part), quantize=form)
    expected = model(TOKENS).logits
    model.save_pretrained(tmp_path, state_dict=model.state_dict() if part else None)
    loaded, notes = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(notes.values())
    assert error(loaded, expected) < (0.05 if form.startswith("fp8") else 1e-6)
    assert torch.equal(model(TOKENS).logits, expected)


def test_a_config_that_would_describe_other_weights_is_not_saved(tmp_path):
    model = build()
    dispatch.patch(model, quantize="fp8")
    model.config.quantization_config = {"quant_method": "fp8"}
    with pytest.raises(InputError, match="quantization_config"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dora", [False, True])
def test_adapters_are_not_quantised(dora):
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "lm_head"], init_lora_weights=False, use_dora=dora)
    model = peft.get_peft_model(build(), config)
    expected = model(TOKENS).logits
    dispatch.patch(model, quantize="fp8")
    adapted = {name.split(".", 6)[-1] for name in quantised(model) if "q_proj" in name or "lm_head" in name}
    assert adapted == (set() if dora else {"q_proj.base_layer"})
    assert 0 < error(model, expected) < 0.1


@pytest.mark.parametrize("listed", ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"])
@pytest.mark.parametrize("pattern", ["mlp.up_proj", "up_proj.weight", "layers.*.mlp.up_proj"])
def test_layers_that_the_model_keeps_in_fp32_are_not_quantised(listed, pattern):
    setattr(model := build(), listed, [pattern])
    assert set(dispatch.patch(model, quantize="fp8").untouched) == {"lm_head", "model.layers.0.mlp.up_proj"}


def test_a_weight_that_its_parent_reads_is_not_quantised():
    model = build("mamba", time_step_rank=16)
    expected = model(TOKENS).logits
    assert "read directly" in dispatch.patch(model, quantize="fp8").untouched["backbone.layers.0.mixer.dt_proj"]
    assert error(model, expected) < 0.1


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its experts are linear layers")
def test_the_report_names_experts_that_are_left_alone():
    model = build("mixtral", num_key_value_heads=2)
    assert "1 x left alone: MoE experts" in str(dispatch.patch(model, quantize="fp8"))
