"""Another library's dependent kernel may read, before its wait, what the kernel before ours wrote."""

import ctypes

import pytest
import torch

from dispatch.backends import get_backend
from dispatch.backends.elementwise.launch import ElementwiseLaunch, RowLayout
from dispatch.backends.elementwise.program import ElementwiseSpec
from dispatch.cuda import driver
from dispatch.cuda.launcher import Launcher, launch_config
from dispatch.cuda.nvrtc import Program
from tests.builders import sm90
from tests.dispatch.backends.gemms import Gemm, make_call
from tuning_tables import Op

SOURCE = """
// The writer releases its dependents at once, and writes a millisecond later. The reader does not wait.
extern "C" __global__ void probe(volatile int* flags, int writes) {
  asm volatile("griddepcontrol.launch_dependents;");
  if (!writes) { flags[1] = flags[0]; return; }
  for (const long long start = clock64(); clock64() - start < 2000000;) {}
  flags[0] = 1;
}
"""


def seen_after(launch):
    """Whether a dependent kernel after `launch` sees what a slow kernel before it writes."""
    binary, flags = Program(SOURCE, "probe", "sm_90a", {}, {}).build(), torch.zeros(2, dtype=torch.int32, device="cuda")
    function, graph = driver.load_function(binary.image, binary.entry, 0), torch.cuda.CUDAGraph()

    def probe(stream, writes):
        values = ctypes.c_void_p(flags.data_ptr()), ctypes.c_int(writes)
        shape = launch_config([1], 1, dependent=not writes)
        Launcher(function, shape, list(map(ctypes.addressof, values)), 0).launch(stream)

    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream().cuda_stream
        probe(stream, True), launch(stream), probe(stream, False)
    graph.replay()
    return bool(flags[1])


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["real"], indirect=True)
@pytest.mark.parametrize("constant", [True, False])
def test_an_engines_gemm_releases_the_next_kernel_only_after_its_wait(hopper, constant):
    """Without constant weights it releases at once. So the plugins then launch it as an ordinary kernel."""
    own = Gemm(make_call(Op.BF16, 8, 512, 256), hopper.device, 0)
    call, d = own.call._replace(dependent=True, constant_weights=constant), own.a.new_empty(8, 512)
    launch = get_backend("sm90").prepare(sm90(8, 64, Op.BF16, swap_operands=True), call, 0, hopper.limits)
    assert seen_after(lambda stream: launch(stream, a=own.a.data_ptr(), w=own.w.data_ptr(), d=d.data_ptr())) == constant


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["real"], indirect=True)
@pytest.mark.parametrize("early", [True, False])
def test_a_small_kernel_releases_the_next_before_its_wait_only_if_asked(hopper, early):
    x, out = torch.ones(2, 4, 256, dtype=torch.bfloat16, device="cuda")
    launch = ElementwiseLaunch(ElementwiseSpec(norm=True), RowLayout(4, 256, 256, releases_early=early), 0)
    assert seen_after(lambda stream: launch(stream, x=x.data_ptr(), weight=x.data_ptr(), out=out.data_ptr())) != early
