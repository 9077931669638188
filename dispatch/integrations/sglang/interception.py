"""How a caller gets the operands of an FP8 product, which SGLang makes deep inside a layer's method."""

import threading
from collections.abc import Callable
from typing import Self

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...ops.dense.base_gemm import GemmOperands


class Offer:
    """While it stands, the next FP8 product that we replace is first offered to `run`, which may give None."""

    def __init__(self, run: Callable[[GemmOperands], Tensor | None]) -> None:
        self._run, self.reached, self.taken = run, False, False

    def __enter__(self) -> Self:
        _offers.standing = self
        return self

    def __exit__(self, *_: object) -> None:
        _offers.standing = None

    def run(self, operands: GemmOperands) -> Tensor | None:
        out = self._run(operands)
        self.reached, self.taken = True, out is not None
        return out


class _Offers(threading.local):
    standing: Offer | None = None


_offers = _Offers()


def offered(operands: GemmOperands) -> Tensor | None:
    return None if is_dynamo_compiling() or _offers.standing is None else _offers.standing.run(operands)
