"""The dense family: one GEMM, D[M,N] = A[M,K] . W[N,K]^T. Every weight format has a dense op."""

from .base import Family


class Dense(Family):
    name = "dense"
    title = "dense ops"

    def op_name(self, format_name: str) -> str:
        return format_name


DENSE = Dense()
