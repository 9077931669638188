"""The activation functions that gated and MoE kernels can apply."""

from enum import StrEnum

from ..errors import InputError


class Activation(StrEnum):
    """The function that is applied to the gate, by vLLM's names. The kernels number them in this order."""

    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"


ACTIVATION_NAMES = {each.value: each for each in Activation}


def parse_activation(name: str) -> Activation:
    """Return the activation of this name, or raise InputError."""
    if name not in ACTIVATION_NAMES:
        raise InputError(f"unknown activation {name!r}; choose from {', '.join(Activation)}")
    return ACTIVATION_NAMES[name]
