import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dispatch.backends import get_backend
from dispatch.backends.cublaslt import library as lt
from dispatch.backends.cublaslt.description import Description
from dispatch.cuda.driver import gpu
from dispatch.errors import UnsupportedCallError
from tests.dispatch.backends.gemms import Gemm, make_call
from tuning_tables import KNOWN_LIMITS, Index, Op, load_catalog
from tuning_tables.configs import config_from_json
from tuning_tables.configs.cublaslt import CublasLtConfig

BACKEND = get_backend("cublaslt")
H100, L40S = KNOWN_LIMITS["h100-sxm"], KNOWN_LIMITS["l40s"]
needs_library = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")


def config(**changes):
    return CublasLtConfig(**{"library_version": 130100, "algorithm": 66, "tile_id": 23} | changes)


@needs_library
def test_numbers_and_layouts_match_the_header():
    import triton

    nvidia = Path(lt.api()._name).parents[2]
    folders = [*nvidia.glob("*/include"), Path(triton.__file__).parent / "backends/nvidia/include"]
    if not shutil.which("g++") or not any((folder / "cublasLt.h").exists() for folder in folders):
        pytest.skip("needs g++ and cublasLt.h")
    facts = {name: getattr(value, "number", value) for name, value in vars(lt).items() if name.startswith("CU")}
    facts["sizeof(cublasLtMatmulAlgo_t)"] = ctypes.sizeof(lt.Algorithm)
    facts["sizeof(cublasLtMatmulHeuristicResult_t)"] = ctypes.sizeof(lt.HeuristicResult)
    for name, _ in lt.HeuristicResult._fields_:
        facts[f"offsetof(cublasLtMatmulHeuristicResult_t, {name})"] = getattr(lt.HeuristicResult, name).offset
    facts |= {"CUBLASLT_REDUCTION_SCHEME_NONE": 0, "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE": 2}
    # The wheels lack what the 16-bit headers include, and the library's own needs only the names of their types.
    stubs = "struct __half; struct __nv_bfloat16;\n#define __CUDA_FP16_H__\n#define __CUDA_BF16_H__\n"
    source = stubs + "#include <cublasLt.h>\n" + "".join(f"static_assert({fact} == {facts[fact]});\n" for fact in facts)
    command = ["g++", "-std=c++17", "-fsyntax-only", "-xc++", "-", *(f"-I{folder}" for folder in folders)]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert len(facts) > 40
    assert done.returncode == 0, done.stderr


@needs_library
def test_the_version_is_the_same_before_torch_is_imported():
    script = "from dispatch.backends.cublaslt import BACKEND; print(BACKEND.versions()['cublaslt'])"
    done = subprocess.run([sys.executable, "-c", script], text=True, capture_output=True, cwd=Path(__file__).parents[3])
    assert done.stdout.strip() == BACKEND.versions()["cublaslt"], done.stderr


@needs_library
def test_the_library_takes_each_algorithm_attribute_at_our_size():
    algorithm = lt.Algorithm()
    for name, attribute in vars(lt).items():
        if name.startswith("CUBLASLT_ALGO_CONFIG"):
            needed = ctypes.c_size_t()
            arguments = (ctypes.byref(algorithm), attribute.number, None, ctypes.c_size_t(0), ctypes.byref(needed))
            lt.check(lt.api().cublasLtMatmulAlgoConfigGetAttribute(*arguments))
            assert needed.value == ctypes.sizeof(attribute.kind), name


@needs_library
@pytest.mark.parametrize("op", ["bf16", "fp8_tensor", "fp8_tensor_fast", "fp8_row", "fp8_row_fast"])
def test_the_descriptor_asks_for_the_ops_numerics(op):
    description = Description(make_call(op, 5, 64, 128, bias=True))

    def read(attribute):
        value = attribute.kind()
        size = ctypes.c_size_t(ctypes.sizeof(value))
        getter = lt.api().cublasLtMatmulDescGetAttribute
        lt.check(getter(description.operation, attribute.number, ctypes.byref(value), size, None))
        return value.value

    assert read(lt.CUBLASLT_MATMUL_DESC_FAST_ACCUM) == op.endswith("fast")
    assert read(lt.CUBLASLT_MATMUL_DESC_A_SCALE_MODE) == read(lt.CUBLASLT_MATMUL_DESC_B_SCALE_MODE) == 3 * ("row" in op)
    assert read(lt.CUBLASLT_MATMUL_DESC_EPILOGUE) == lt.CUBLASLT_EPILOGUE_BIAS


@needs_library
def test_a_scalar_on_one_side_is_refused_unless_it_is_a_vector_of_one():
    assert Description(make_call("fp8_row", 1, 64, 128, scale_strides={"a": 0})).vector_scales
    for side in "aw":
        with pytest.raises(UnsupportedCallError, match="single scale"):
            Description(make_call("fp8_row", 2, 64, 128, scale_strides={side: 0}))


@pytest.mark.parametrize(
    ("changes", "op", "limits", "reason"),
    [
        ({}, "fp8_row", L40S, "only on Hopper"),
        ({"library_version": 120800}, "fp8_row", H100, "12.9"),
        ({}, "fp8_tensor", L40S.model_copy(update={"arch": 86}), "sm_89"),
        ({"fast_accumulation": True}, "fp8_tensor", H100, "fast accumulation"),
        ({"splits": 2, "reduction_scheme": 1}, "bf16", H100, "fp32"),
        ({"splits": 2, "reduction_scheme": 4}, "fp8_tensor", H100, "fp32"),
        ({}, "mxfp4", H100, "no kernel"),
    ],
)
def test_illegal_configs(changes, op, limits, reason):
    assert reason in config(**changes).illegal_reason(Op(op), limits, 4096, 4096)


def test_the_stored_form_loads():
    stored = {"backend": "cublaslt", "library_version": 130100, "algorithm": 66, "tile_id": 23, "splits": 4}
    assert config_from_json(stored) == config(splits=4)
    assert config(splits=4).to_json() == stored
    assert config_from_json(stored).illegal_reason(Op.FP8_TENSOR, L40S, None, None) is None


@needs_library
def test_an_algorithm_from_another_release_is_refused():
    with pytest.raises(UnsupportedCallError, match=r"from cuBLASLt 12\.0\.1"):
        BACKEND.prepare(config(library_version=120001), make_call("bf16", 64, 512, 1024), 0, H100)


@pytest.mark.gpu
def test_an_algorithm_that_does_not_exist_is_refused():
    call, limits = make_call("bf16", 64, 512, 1024), gpu(0).limits
    with pytest.raises(UnsupportedCallError):
        BACKEND.prepare(config(library_version=lt.version(), algorithm=9999), call, 0, limits)


@pytest.mark.gpu
def test_every_shipped_algorithm_serves_with_a_bias():
    index = Index(load_catalog().entries, gpu(0).slug, gpu(0).limits, BACKEND.versions())
    if not (rows := [row for row, _ in index.serving() if row.config.backend == "cublaslt"]):
        pytest.skip("no shipped algorithm is for this GPU and this cuBLASLt")
    checked = set()
    for row in rows:
        call = make_call(*row.problem, bias=True)
        launch = BACKEND.prepare(row.config, call, 0, gpu(0).limits)
        if (kind := (row.op, row.config.algorithm)) not in checked and call.m * call.n < 1 << 26:
            checked.add(kind)
            (gemm := Gemm(call)).run(launch)
            gemm.check(str(row))
    assert checked


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["bf16", "fp8_tensor"])
def test_every_suggestion_is_rebuilt_and_right(op):
    call, limits = make_call(op, 16, 512, 16384), gpu(0).limits
    if call.op.is_fp8 and limits.arch < 89:
        pytest.skip("needs FP8 tensor cores")
    gemm = Gemm(call)
    configs = [candidate.config for candidate in BACKEND.space(call.problem, limits)]
    assert configs
    assert set(configs) == set(Description(call).suggestions(lt.handle(0)))
    for suggested in configs:
        gemm.run(BACKEND.prepare(suggested, call, 0, limits))
        gemm.check(repr(suggested))
