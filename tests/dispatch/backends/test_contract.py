"""What every backend promises. On a Hopper GPU the Triton kernel is also run as it is built for the L40S."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dispatch.backends import BACKEND_NAMES, Call, get_backend
from dispatch.cuda import driver
from dispatch.errors import BuildError, UnsupportedCallError
from tests.builders import H100, L40S
from tests.dispatch.backends.gemms import Gemm, build_all, make_call
from tuning_tables import Op, Problem
from tuning_tables.configs import CONFIG_TYPES, config_from_json
from tuning_tables.configs.cublaslt import CublasLtConfig
from tuning_tables.configs.engine_moe import ENGINE_CONFIGS
from tuning_tables.families import DENSE, Routing
from tuning_tables.ops import ops_of

OWN_BACKENDS = sorted(set(BACKEND_NAMES) - {kind.backend for kind in ENGINE_CONFIGS.values()})
"""The engines' kernels are tested in tests/dispatch/integrations/engine_configs.py."""
COMPILED = [("sm90", H100), ("triton", H100), ("triton", L40S)]
SIZES = [(1, 1024, 2048), (37, 400, 1424), (300, 1040, 1152), (2100, 2064, 640)]


def test_each_backend_has_a_config_type_and_names_its_versions():
    assert {*BACKEND_NAMES, "torch"} == set(CONFIG_TYPES)
    for backend in map(get_backend, OWN_BACKENDS):
        assert set(backend.versions()) == {*backend.libraries, *backend.sources}


@pytest.mark.parametrize("name", OWN_BACKENDS)
def test_an_op_that_a_backend_does_not_list_is_refused(name):
    """It has a listed op's numerics, so nothing but the backend's own list can tell it apart."""
    op, dims = (Op.MOE_BF16, Routing(8, 2, 8).dims) if name == "sm90_moe" else (Op.BF16, ())
    made_up = str.__new__(Op, "made_up")
    made_up._name_, made_up._value_ = "MADE_UP", "made_up"
    made_up.family, made_up.weight_format = op.family, op.weight_format
    backend, call = get_backend(name), Call.contiguous(Problem(made_up, 16, 4096, 4096, dims))
    guesses = [each.config for each in backend.space(call.problem._replace(op=op), H100, 1)]
    config = guesses[0] if guesses else CublasLtConfig(library_version=130100, algorithm=66)
    assert (config.backend, config.illegal_reason(op, H100)) == (name, None)
    assert config.illegal_reason(made_up, H100) == f"the {name} backend has no kernel for made_up"
    assert not backend.space(call.problem, H100)
    with pytest.raises(UnsupportedCallError, match="no kernel for made_up"):
        backend.build(config, call, H100)
    with pytest.raises(UnsupportedCallError, match="no kernel for made_up"):
        backend.prepare(config, call, 0, H100)


@pytest.mark.parametrize(("name", "limits"), COMPILED)
@pytest.mark.parametrize("op", list(ops_of(DENSE)))
def test_a_space_is_legal_distinct_ordered_and_storable(name, limits, op):
    backend = get_backend(name)
    for size in [
        (1, 4096, 4096),
        (200, 576, 7168),
        (5000, 28672, 4096),
        (256, 256, 524288),
        (32768, 32768, 128),
        (3, op.weight_format.n_multiple if op.weight_format.repacked else 8, 128),
    ]:
        problem = Problem(op, *size)
        space = backend.space(problem, limits)
        configs = [candidate.config for candidate in space]
        assert bool(space) == (name == "sm90" or not op.is_weight_only), problem
        assert len(set(configs)) == len(configs)
        assert [config.illegal_reason(op, limits, *size[1:]) for config in configs] == [None] * len(configs)
        assert [each.estimate_us for each in space] == sorted(each.estimate_us for each in space)
        assert all(config_from_json(config.to_json()) == config for config in configs[:5])
        assert backend.assess(configs[:5], problem, limits) == list(space[:5])


@pytest.mark.parametrize(("name", "limits"), COMPILED)
def test_nothing_is_offered_for_a_problem_that_cannot_run(name, limits):
    assert not get_backend(name).space(Problem(Op.BF16, 8205, 5921, 2949), limits)


def test_the_hopper_kernel_is_not_offered_on_ada():
    assert not get_backend("sm90").space(Problem(Op.BF16, 8, 4096, 4096), L40S)


@pytest.mark.parametrize(("name", "limits"), [("sm90", H100), ("triton", L40S)])
@pytest.mark.parametrize("op", list(ops_of(DENSE)))
def test_the_best_guesses_compile_within_the_gpus_limits(name, limits, op):
    backend = get_backend(name)
    for m in (16, 2048):
        call = Call.contiguous(Problem(op, m, 4096, 4096))
        for candidate in backend.space(call.problem, limits, 1):
            binary = backend.build(candidate.config, call, limits)
            assert binary.image.startswith(b"\x7fELF")
            assert 0 < binary.shared_bytes <= limits.shared_bytes
            assert not binary.notes.get("serialized_wgmma")
            assert backend.is_built(candidate.config, call, limits)


@pytest.fixture(params=["sm90", "triton", "triton for the L40S", "cublaslt"])
def subject(request):
    backend, limits = get_backend(request.param.split()[0]), driver.gpu(0).limits
    if "L40S" in request.param:
        if limits.arch != 90:
            pytest.skip("only Hopper stands in for the L40S")
        limits = L40S.model_copy(update={"host_arch": 90})
    if request.param == "sm90" and limits.arch != 90:
        pytest.skip("needs a Hopper GPU")
    torch.zeros(1, device="cuda")
    return backend, limits


def launches(backend, limits, call, count):
    """Spread over the space, and with a split among them where there is one."""
    configs = [candidate.config for candidate in backend.space(call.problem, limits)]
    split = [config for config in configs if (config.splits or 1) > 1][:1]
    for config in dict.fromkeys(configs[:: max(1, -(-len(configs) // count))] + split):
        try:
            yield config, backend.prepare(config, call, 0, limits)
        except BuildError as error:
            assert "spills" in str(error) or "shared memory" in str(error)
        except UnsupportedCallError:
            assert backend.space_needs_gpu()


@pytest.mark.gpu
@pytest.mark.parametrize("op", list(ops_of(DENSE)))
def test_gemms_are_right(subject, op):
    backend, limits = subject
    ran = 0
    for at, (m, n, k) in enumerate(SIZES):
        n -= n % op.weight_format.n_multiple * op.weight_format.repacked
        call = make_call(
            op, m, n, k - k % 128 * op.is_weight_only, pad=16 * (at % 2), half_out=at == 2 and op.is_fp8, bias=at > 0
        )
        gemm = Gemm(call, vector_offset=int(at == 3 and op is not Op.FP8_BLOCK))
        for config, launch in launches(backend, limits, call, 1):
            first = gemm.run(launch).clone()
            gemm.check(config.summary())
            assert torch.equal(gemm.run(launch), first)
            ran += 1
    if not ran:
        assert op.is_weight_only or op is Op.FP8_BLOCK or (op.is_rowwise and backend.space_needs_gpu())
        pytest.skip("this backend has no kernel for the op")


@pytest.mark.gpu
def test_a_nan_stays_in_its_row(subject):
    gemm = Gemm(make_call("bf16", 37, 400, 1424))
    gemm.a[5, 77] = torch.nan
    for _, launch in launches(*subject, gemm.call, 2):
        assert gemm.run(launch).isnan().any(1).nonzero().flatten().tolist() == [5]


@pytest.mark.gpu
def test_one_launch_serves_many_threads_streams_and_graphs(subject):
    call = make_call("fp8_tensor", 16, 512, 8192)
    *_, (_, launch) = launches(*subject, call, 1)
    gemms, start = [Gemm(call, seed=seed) for seed in range(6)], threading.Barrier(6)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gemms[0].run(launch)

    def work(gemm):
        stream = torch.cuda.Stream()
        start.wait()
        with torch.cuda.stream(stream):
            for _ in range(100):
                graph.replay() if gemm is gemms[0] else gemm.run(launch)
        stream.synchronize()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, gemms))
    for gemm in gemms:
        gemm.check()


@pytest.mark.gpu
def test_an_output_past_two_to_the_31_elements(subject):
    backend, limits = subject
    call = make_call("fp8_tensor", 66_000, 32_768, 128)
    config = backend.space(call.problem, limits)[0].config
    build_all([(config, call, limits)])
    a, w = (torch.randn(rows, 128, device="cuda").to(torch.float8_e4m3fn) for rows in (call.m, call.n))
    d, one = torch.full((call.m, call.n), torch.nan, dtype=torch.bfloat16, device="cuda"), torch.ones(1, device="cuda")
    addresses = {"a": a.data_ptr(), "w": w.data_ptr(), "d": d.data_ptr(), "scale_a": one.data_ptr()}
    backend.prepare(config, call, 0, limits)(
        torch.cuda.current_stream().cuda_stream, **addresses, scale_w=one.data_ptr()
    )
    for rows in (slice(0, 64), slice(65_500, 65_600), slice(-64, None)):
        torch.testing.assert_close(d[rows].float(), a[rows].float() @ w.float().T, rtol=0.01, atol=0.05)
    assert not d.sum(1).isnan().any()
