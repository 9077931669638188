"""Where SGLang, with its default options on an NVIDIA GPU, runs a model's shared experts as routed ones.

Every token then goes to them, so DeepSeek-V3's layer has 257 experts and a top-k of 9. vLLM keeps them apart.
"""

from typing import NamedTuple

from .config import EXPERT_COUNT
from .sharding import Ranks


class _Rule(NamedTuple):
    """The conditions under which SGLang fuses one architecture's shared experts."""

    routed: int | None = None
    """The only number of routed experts with which it does so, if there is such a limit."""
    several_shared: bool = False
    with_expert_parallelism: bool = False


_RULES = {
    "DeepseekV3ForCausalLM": _Rule(routed=256),
    "GlmMoeDsaForCausalLM": _Rule(routed=256),
    "Dots3NoteForCausalLM": _Rule(routed=256),
    "Glm4MoeForCausalLM": _Rule(several_shared=True),
    "Glm4MoeLiteForCausalLM": _Rule(),
    "Glm4vMoeForConditionalGeneration": _Rule(),
    "Glm5NextForConditionalGeneration": _Rule(),
    "MiniMaxM3SparseForCausalLM": _Rule(),
    "MiniMaxM3SparseForConditionalGeneration": _Rule(),
    "Qwen3NextForCausalLM": _Rule(with_expert_parallelism=True),
    "BailingMoeV3ForCausalLM": _Rule(with_expert_parallelism=True),
}
"""The rules by `architectures` entry. SGLang compares that name, so DeepSeek-V2 and V3.2 are not here."""


def fused_shared_experts(ranks: Ranks, shared_width: int, expert_width: int) -> int:
    """Return how many experts each rank gains from a shared MLP of this intermediate size."""
    rule, (count, rest) = _RULES.get(ranks.config.architecture), divmod(shared_width, expert_width)
    if rule is None or ranks.engine != "sglang" or rest:
        return 0
    fits = rule.routed in (None, ranks.config.size(*EXPERT_COUNT, default=0, least=0))
    allowed = (count == 1 or rule.several_shared) and (ranks.ep == 1 or rule.with_expert_parallelism)
    return count if fits and allowed else 0
