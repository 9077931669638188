"""Reading the `lora_a` and `lora_b` arguments of `lora_linear` as one 3-D stack of each for every slice of N."""

from collections.abc import Sequence

from torch import Tensor

from ...errors import InputError

Stacks = Tensor | Sequence[Tensor | None]

_WIDTH_UNIT = 8
"""The kernels take slices whose widths are multiples of this."""
_FORM = "lora_a and lora_b need a stack each for every slice: [slots, rank, K] and [slots, N, rank], or None for both"


def read_stacks(lora_a: Stacks, lora_b: Stacks, n: int) -> tuple[list[Tensor], list[Tensor]]:
    """Return each slice's A and B, with zeros for a slice that is None. Both lists are empty if all slices are."""
    given_a, given_b = _per_slice(lora_a), _per_slice(lora_b)
    if not given_a or len(given_a) != len(given_b):
        raise InputError(_FORM)
    all_a, all_b, missing = [], [], []
    for at, a in enumerate(given_a):
        b = given_b[at]
        if a is None and b is None:
            missing.append(at)
        else:
            all_a.append(_stack(a))
            all_b.append(_stack(b))
    if missing and all_a:
        _insert_zeros(all_a, all_b, missing, n)
    return all_a, all_b


def _per_slice(given: Stacks) -> Sequence[Tensor | None]:
    return [given] if given is None or isinstance(given, Tensor) else given


def _stack(given: Tensor | None) -> Tensor:
    if isinstance(given, Tensor):
        if (dims := given.dim()) == 3:
            return given
        if dims == 4 and given.shape[1] == 1:  # vLLM's layout
            return given.squeeze(1)
    raise InputError(_FORM)


def _insert_zeros(all_a: list[Tensor], all_b: list[Tensor], missing: list[int], n: int) -> None:
    """Insert stacks of zeros at the `missing` slices, which share the columns of N that the others leave."""
    if missing[-1] - missing[0] >= len(missing):
        raise InputError(
            f"slices {missing} are None and not adjacent, so their widths are unknown; pass zeros for all but one"
        )
    left = n - sum(each.shape[1] for each in all_b)
    if left <= 0:
        raise InputError(f"lora_b leaves none of the weight's {n} rows for the slices that are None")
    width = left // (_WIDTH_UNIT * len(missing)) * _WIDTH_UNIT
    zero_a, (slots, _, rank) = all_a[0].new_zeros(all_a[0].shape), all_b[0].shape
    for at in missing:
        all_a.insert(at, zero_a)
        all_b.insert(at, zero_a.new_zeros((slots, left if at == missing[-1] else width, rank)))
        left -= width
