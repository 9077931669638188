"""The tensor operations of bf16 and fp16, which are the defaults of `TensorFormat`."""

from ..base import TensorFormat

FORMAT = TensorFormat
