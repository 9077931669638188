"""One rank's share of a weight, under tensor and expert parallelism."""

from typing import NamedTuple

from ..errors import InputError
from ..ops import Op
from ..weight_formats import SCALE_BLOCK
from .config import ModelConfig, StoredWeight
from .roles import Role, Split

_VOCABULARY_PADDING = 64


class SplitError(InputError):
    """The model cannot be split among these ranks."""


class Share(NamedTuple):
    """One rank's part of a weight."""

    parts: tuple[int, ...]
    """Its N, as the pieces that are divided separately, such as Q, K and V."""
    k: int


class Ranks(NamedTuple):
    """A model and the parallelism that it is served with."""

    config: ModelConfig
    tp: int
    ep: int
    engine: str | None
    padded: bool
    """Whether the vocabulary is padded, as engines do."""
    redundant_experts: int = 0

    def share(self, weight: StoredWeight, role: Role, ops: tuple[Op, ...], group_size: int | None = None) -> Share:
        """Return one rank's part of a weight. `group_size` is the checkpoint's, where its op does not fix that."""
        ranks = max(self.tp // self.ep, 1) if weight.experts else self.tp
        what = "MLP" if role.label.endswith(("gate", "up", "down")) else role.label
        what = f"{'expert ' * bool(weight.experts)}{what} features"
        parts: tuple[int, ...]
        if role.split is Split.ROW:
            parts, k = (weight.n,), self._divide(weight.k, what, ranks)
        else:
            parts, k = self._columns(weight, role.split, what, ranks), weight.k
        if ranks > 1 and role.split is not Split.WHOLE:
            for op in (op for op in ops if not (op.is_weight_only and weight.experts)):  # engines pad those
                _check_scale_blocks(op, role, (k,) if role.split is Split.ROW else parts, group_size)
        return Share(parts, k)

    def held(self, experts: int) -> tuple[int, ...]:
        """Return how many of a layer's experts a rank holds. Where vLLM's last ranks hold one fewer, both counts."""
        if not experts:
            return (0,)
        total = experts + self.redundant_experts
        if self.ep > total or (total % self.ep and (self.engine != "vllm" or self.redundant_experts)):
            redundant = f", of which {self.redundant_experts} are redundant" * bool(self.redundant_experts)
            raise SplitError(f"--ep {self.ep} does not divide the {total} experts{redundant}")
        return tuple(dict.fromkeys((-(-total // self.ep), total // self.ep)))

    def _columns(self, weight: StoredWeight, split: Split, what: str, ranks: int) -> tuple[int, ...]:
        n, config = weight.n, self.config
        if split is Split.VOCABULARY:
            n += -n % _VOCABULARY_PADDING * (self.padded or ranks > 1)
            what = "vocabulary entries"
        if split is Split.WHOLE or ranks == 1:
            return (n,)
        if split in (Split.QUERY, Split.QKV):
            self._divide(weight.heads or config.heads, "attention heads", ranks)
        if split is Split.KEY_VALUE:
            return (self._key_value(n, weight.kv_heads or config.kv_heads),)
        if split is Split.QKV:
            q = (weight.heads or config.heads) * config.head_dim
            kv = self._key_value((n - q) // 2, max((n - q) // 2 // config.head_dim, 1))
            return q // ranks, kv, kv
        if split is Split.MAMBA:
            return (self._mamba(n),)
        if split is Split.GATE_UP:
            return (self._divide(n // 2, what, ranks),) * 2
        return (self._divide(n, what, ranks),)

    def _key_value(self, n: int, heads: int) -> int:
        return n // heads * (1 if self.tp % heads == 0 else self._divide(heads, "KV heads", self.tp))

    def _mamba(self, n: int) -> int:
        """Return one rank's N of a Mamba input projection. With a single group, B and C are replicated."""
        groups = self.config.size("n_groups", "mamba_n_groups", "mamba_ngroups", "mamba_num_groups", default=0)
        state = 2 * self.config.size("ssm_state_size", "mamba_d_state", "state_size", default=0) * (groups == 1)
        if groups > 1:
            self._divide(groups, "Mamba groups", self.tp)
        return self._divide(n - state, "Mamba features", self.tp) + state

    def _divide(self, total: int, what: str, ranks: int) -> int:
        if total % ranks:
            raise SplitError(f"--tp {self.tp} does not divide the {total} {what}")
        return total // ranks


def check_expert_ranks(tp: int, ep: int, engine: str | None) -> None:
    """Raise unless `ep` suits `tp`. Above `tp`, attention is data-parallel. Below it, each expert is split too."""
    if tp % ep and ep % tp:
        raise SplitError(f"--ep {ep} must divide --tp {tp}, or be a multiple of it")
    if engine == "vllm" and 1 < ep < tp:
        raise SplitError(f"vLLM spreads experts over all ranks or none, so it has no --ep {ep} with --tp {tp}")


def _check_scale_blocks(op: Op, role: Role, sizes: tuple[int, ...], group_size: int | None) -> None:
    groups = op.weight_format.groups
    along_k = max(group_size or groups.size, 1) if groups else 1  # each rank gets a copy of a whole channel's scale
    block = SCALE_BLOCK if op.is_blockwise else along_k if role.split is Split.ROW else 1
    if cut := next((size for size in sizes if size % block), None):
        raise SplitError(f"each rank would hold {cut} features of {role.label}, which splits a scale block of {block}")
