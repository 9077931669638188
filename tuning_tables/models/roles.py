"""What a weight's name says of its job, and so of how engines fuse it with others and split it among ranks."""

from enum import Enum, auto
from typing import NamedTuple

from ..ops import Op
from ..workload import HEAD, LATENT_KV
from .config import StoredWeight
from .quantisation import CheckpointFormat


class Split(Enum):
    """How tensor parallelism divides a weight among ranks."""

    WHOLE = auto()
    """Every rank holds all of it."""
    COLUMN = auto()
    ROW = auto()
    QUERY = auto()
    KEY_VALUE = auto()
    """Divided by KV heads, which are replicated where there are fewer of them than ranks."""
    QKV = auto()
    GATE_UP = auto()
    MAMBA = auto()
    VOCABULARY = auto()


class Role(NamedTuple):
    """What a weight does in its model."""

    label: str
    split: Split
    fused: str | None = None
    """The label of the one GEMM into which engines fuse it and its siblings."""
    quantised: bool = True
    """False for a weight that stays in 16 bits, whatever the checkpoint lists."""
    known: bool = True


class LinearLayer(NamedTuple):
    """A stored weight, with its role, its format and the ops that it is multiplied in."""

    weight: StoredWeight
    role: Role
    format: CheckpointFormat
    ops: tuple[Op, ...]


def _by_name(*tables: dict[str, Role]) -> dict[str, Role]:
    """Merge tables whose keys each list several names into one with a key for each name. Later tables win."""
    return {name: role for table in tables for names, role in table.items() for name in names.split()}


_ATTENTION = {
    "q_proj wq query": Role("q", Split.QUERY, "qkv"),
    "k_proj wk key": Role("k", Split.KEY_VALUE, "qkv"),
    "v_proj wv value": Role("v", Split.KEY_VALUE, "qkv"),
    "qkv_proj c_attn query_key_value wqkv Wqkv W_pack": Role("qkv", Split.QKV),
    "o_proj out_proj wo c_proj dense": Role("o", Split.ROW),
    "gate_proj g_proj": Role("attention gate", Split.COLUMN),
    "q_a_proj": Role("q_a", Split.WHOLE, "qkv_a"),
    "kv_a_proj_with_mqa": Role("kv_a", Split.WHOLE, "qkv_a"),
    "q_b_proj": Role("q_b", Split.QUERY),
    "kv_b_proj": Role(LATENT_KV, Split.QUERY),
    "in_proj_qkv": Role("linear qkv", Split.COLUMN, "linear qkv_z"),
    "in_proj_z": Role("linear z", Split.COLUMN, "linear qkv_z"),
    "in_proj_qkvz": Role("linear qkvz", Split.COLUMN),
    "in_proj_b": Role("linear b", Split.COLUMN, "linear b_a"),
    "in_proj_a": Role("linear a", Split.COLUMN, "linear b_a"),
    "in_proj_ba": Role("linear ba", Split.COLUMN),
}
_INDEXER = {
    "wq_b": Role("indexer q", Split.WHOLE),
    "wk": Role("indexer k", Split.WHOLE, "indexer k_weights", quantised=False),
    "weights_proj": Role("indexer weights", Split.WHOLE, "indexer k_weights", quantised=False),
}
_MLP = {
    "gate_proj w1": Role("gate", Split.COLUMN, "gate_up"),
    "up_proj w3": Role("up", Split.COLUMN, "gate_up"),
    "gate_up_proj input_linear": Role("gate_up", Split.GATE_UP),
    "fc1 c_fc fc_in dense_h_to_4h": Role("up", Split.COLUMN),
    "down_proj w2 fc2 c_proj fc_out dense_4h_to_h output_linear": Role("down", Split.ROW),
    "shared_expert_gate": Role("shared expert router", Split.WHOLE, quantised=False),
}
_MAMBA = {"in_proj": Role("mamba in", Split.MAMBA), "out_proj": Role("mamba out", Split.ROW)}
_CONVOLUTION = {"in_proj": Role("conv in", Split.COLUMN), "out_proj": Role("conv out", Split.ROW)}
_REPLICATED = ("per_layer_input_gate", "per_layer_projection", "fc1_latent_proj", "fc2_latent_proj")
_PROJECTIONS = {name: Role(name, Split.WHOLE) for name in _REPLICATED}
_PROJECTIONS["per_layer_model_projection"] = Role("per_layer_model_projection", Split.COLUMN)
_BY_PARENT = {
    "indexer": _by_name(_INDEXER),
    "self": _by_name(_ATTENTION),
    "conv": _by_name(_CONVOLUTION),
    "mlp": _by_name(_MLP, _PROJECTIONS),
    **dict.fromkeys(("mixer", "mamba"), _by_name(_ATTENTION, _MLP, _MAMBA, _PROJECTIONS)),
}
"""The roles by the name of a weight's parent module. Hybrid models call layers of every kind "mixer"."""


def role_of(weight: StoredWeight) -> Role:
    """Return the role that a weight's name shows. An unknown name is taken for a weight that is never split."""
    *path, leaf = (part for part in weight.name.split(".") if not part.isdigit())
    parent = path[-1] if path else ""
    if leaf == "lm_head":
        return Role(HEAD, Split.VOCABULARY, quantised=False)
    if leaf in ("gate", "router") or parent in ("gate", "router"):
        return Role("router", Split.WHOLE, quantised=False)
    roles = _BY_PARENT.get("self" if "attn" in parent or "attention" in parent else parent, _BY_PARENT["mlp"])
    role = roles.get(leaf) or Role(leaf[:40], Split.WHOLE, known=False)
    kind = "expert " if weight.experts else "shared expert " if "share" in parent else ""
    return role._replace(label=kind + role.label, fused=role.fused and kind + role.fused)
