"""What every registered weight format promises, including one that is added as a folder with no other edit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dispatch
from dispatch.backends import Call, best_guess, get_backend
from dispatch.cuda import driver
from dispatch.formats import format_of
from dispatch.ops.dense import dense_gemm
from tests.builders import H100
from tests.dispatch import tensors
from tests.dispatch.backends.gemms import relative_error
from tuning_tables import Problem
from tuning_tables.families import DENSE
from tuning_tables.ops import ops_of

M, N, K = 21, 384, 512
each_format = pytest.mark.parametrize("op", list(ops_of(DENSE)))


def operands(op, device="cpu"):
    """Return a random input and weight, and their product in float64."""
    weight_format, generator = format_of(op), torch.Generator(device).manual_seed(0)
    x = weight_format.first_rows(weight_format.random_input(M + 3, K, generator), M)
    weight = weight_format.random_weight(N, K, generator)
    return x, weight, weight_format.input_reference(x) @ weight_format.weight_reference(weight).T


@each_format
def test_a_weight_survives_quantising_and_has_the_size_that_the_tables_count(op):
    weight_format, original = format_of(op), torch.randn(N, K, generator=torch.Generator().manual_seed(0)) * 3
    weight = weight_format.quantize_weight(original)
    allowed = {16: 0.004, 8: 0.04, 4: 0.13}[op.weight_format.weight.bits]
    assert relative_error(weight_format.weight_reference(weight), original.double()) < allowed
    counted = weight if op.is_weight_only else [weight.values]
    assert sum(each.nbytes for each in counted if each is not None) == op.weight_format.stored_bytes(N * K)


@each_format
def test_a_range_of_rows_is_that_part_of_the_whole_reference(op):
    weight_format, (x, weight, _) = format_of(op), operands(op)
    for reference, matrix, start in (
        (weight_format.weight_reference, weight, 128),
        (weight_format.input_reference, x, 0),
    ):
        whole, part = reference(matrix), slice(start, start + 9)
        assert torch.equal(reference(matrix, part), whole[part])
        at_end = matrix.scales if weight_format.scales_accumulator else 1
        assert torch.equal(reference(matrix, scaled=False) * at_end, whole)


@each_format
def test_the_baseline_and_a_miss_agree_with_the_reference(op):
    x, weight, exact = operands(op)
    baseline = format_of(op).torch_gemm(x, weight, torch.empty(M, N, dtype=format_of(op).output_dtype))
    assert max(relative_error(each, exact) for each in (baseline, dense_gemm(op, x, weight))) < 0.004
    assert [(miss.op, miss.n, miss.k) for miss in dispatch.stats().by_miss] == [(op, N, K)]


@each_format
def test_a_hit_agrees_with_the_reference(gpu_or_stand_in, tuned, op):
    tuned(op, N, K)
    x, weight, exact = operands(op, tensors.DEVICE)
    assert relative_error(dense_gemm(op, x, weight), exact) < (0.01 if op.is_fast else 0.004)
    assert tensors.counts() == (1, 0)


@each_format
def test_the_hopper_kernel_compiles_with_the_formats_decode_step(op):
    problem = Problem(op, 16, 4096, 4096)
    assert get_backend("sm90").build(best_guess(problem, H100), Call.contiguous(problem), H100).image


@pytest.mark.parametrize(("marker", "count"), [("not gpu", 5), pytest.param("gpu", 1, marks=pytest.mark.gpu)])
def test_a_new_format_is_one_folder(tmp_path, marker, count):
    """Runs this file's other tests on a copy of `dispatch` that has gained `made_up/`."""
    if marker == "gpu" and driver.gpu(0).limits.arch != 90:
        pytest.skip("needs a Hopper GPU")
    here = Path(__file__)
    shutil.copytree(Path(dispatch.__file__).parent, tmp_path / "dispatch")
    shutil.copytree(here.with_name("made_up"), tmp_path / "dispatch/formats/made_up")
    command = [sys.executable, "-m", "pytest", here, "-k", "made_up", "-m", marker, "-o", f"pythonpath={tmp_path} ."]
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    ran = subprocess.run(command, env=os.environ | {"PYTHONPATH": search_path}, capture_output=True, text=True)
    assert f"{count} passed" in ran.stdout, ran.stdout + ran.stderr
