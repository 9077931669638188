"""Saving a Hugging Face model that holds quantised layers, so that `from_pretrained` loads it correctly.

transformers would write the quantised elements, and on loading take them for plain weights and drop their scales.
Its class is wrapped, not one model, because a layer cannot know the models that hold it.
"""

import inspect
import sys
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from tuning_tables import InputError


def adapt_save_pretrained(layer_type: type[torch.nn.Module]) -> None:
    """Make `save_pretrained` write dequantised weights for such layers. Other models are saved as before."""
    if (module := sys.modules.get("transformers.modeling_utils")) is not None:
        _wrap(module.PreTrainedModel, layer_type)  # type: ignore[arg-type]


@cache
def _wrap(model_type: Any, layer_type: type[torch.nn.Module]) -> None:
    original = model_type.save_pretrained

    @wraps(original)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        layers = {
            name: each for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, layer_type)
        }
        if not layers or getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter is saved
            return original(model, *args, **kwargs)
        if getattr(model.config, "quantization_config", None) and getattr(model, "hf_quantizer", None) is None:
            raise InputError(
                "this model's quantised layers are saved in 16 bits, but its config has a quantization_config; "
                "delete that first, or save model.state_dict() with torch.save"
            )
        call = inspect.signature(original).bind(model, *args, **kwargs)
        state = call.arguments.get("state_dict") or model.state_dict()
        call.arguments["state_dict"] = _dequantized(state, layers, model.dtype)
        return original(*call.args, **call.kwargs)

    model_type.save_pretrained = save_pretrained


def _dequantized(state: dict[str, Tensor], layers: dict[str, Any], dtype: torch.dtype) -> dict[str, Tensor]:
    state = dict(state)
    for name, layer in layers.items():
        buffers = {key: state.pop(f"{name}.{key}") for key, _ in layer.named_buffers() if f"{name}.{key}" in state}
        if "weight" in buffers:
            state[f"{name}.weight"] = layer.dequantize_state(dict(layer.named_buffers()) | buffers).to("cpu", dtype)
    return state
