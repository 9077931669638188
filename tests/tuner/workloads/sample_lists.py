"""Samples of other tools' shape lists, and a function that reads one."""

from tuner.workloads import from_file

TUNABLEOP = """Validator,PT_VERSION,2.11.0
GemmTunableOp_BFloat16_TN,tn_4096_16_1024_ld_1024_1024_4096,Default,inf
GemmAndBiasTunableOp_Half_TN,tn_512_7_256,Gemm_1,0.1,more
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_2048_3_512_ld_512_512_2048_rw_1_bias_None
ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_Half_TN,tn_2048_3_512_ld_512_512_2048_rw_0_bias_Half
ScaledGemmTunableOp_Float8_e5m2_Float8_e4m3fn_Half_TN,tn_16_16_16_rw_0
GemmStridedBatchedTunableOp_Half_TN,tn_64_64_64_B_8_ld_64_64_64
GemmTunableOp_float_TN,tn_8_8_8
GemmTunableOp_Half_NN,nn_8_8_8
"""


def call(kind, rows, columns, extra="", stamp=""):
    operand = f"[type={kind} rows=1024 cols={{}} ld=1024]"
    return (
        f"{stamp}[cublasLt][77][Trace][cublasLtTSTMatmul] A=0X7F00 "
        f"Adesc={operand.format(rows)} Bdesc={operand.format(columns)} "
        f"Ddesc=[type=R_16BF rows={rows} cols={columns} ld={rows}] "
        f"computeDesc=[computeType=COMPUTE_32F transa=OP_T{extra}]\n"
    )


def read(folder, content, name="list", ops=()):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    workload = from_file(folder / name, ops=ops)
    return [(each.op, each.m, each.n, each.k, each.count) for each in workload.shapes], dict(workload.skipped)
