"""The scheduler and the epilogue can be exchanged, with and without split-K."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from dispatch.backends.sm90.launch import Sm90Launch
from dispatch.backends.sm90.params import Params
from dispatch.backends.sm90.program import Variant, program
from dispatch.cuda import driver
from dispatch.errors import BuildError
from tests.builders import H100, sm90
from tests.dispatch.backends.gemms import Gemm, make_call

SOURCE = Path(__file__).with_name("other_parts.cu").read_text()
CALL = make_call("fp8_row", 300, 200, 1024, bias=True)
CONFIGS = [sm90(direct_store=True, schedule="TILE1D", grid_shape=(3, 1), splits=splits) for splits in (None, 2)]


def build(config, source=SOURCE):
    return replace(program(Variant.of(config, CALL.op, False, H100)), source=source).build()


@pytest.mark.parametrize("config", CONFIGS)
def test_other_parts_compile(config):
    assert build(config).code_digest != program(Variant.of(config, CALL.op, False, H100)).build().code_digest


def test_parts_that_do_not_go_together_do_not_compile():
    with pytest.raises(BuildError, match="must see each output once"):
        build(CONFIGS[0], SOURCE.replace("OVERLAPS_AT_EDGES = false", "OVERLAPS_AT_EDGES = true"))


@pytest.mark.gpu
@pytest.mark.parametrize("config", CONFIGS)
def test_a_count_from_the_gpu_and_an_output_of_another_type_and_width(config):
    if (limits := driver.gpu(0).limits).arch != 90:
        pytest.skip("needs a Hopper GPU")
    gemm, launch = Gemm(CALL), Sm90Launch(build(config), config, CALL, 0, limits, Params).run
    expected = gemm.reference()[0].unflatten(1, (-1, 2)).sum(2)
    counted = torch.cat([torch.zeros(1, device="cuda"), gemm.scale_w])
    for tokens in (0, 1, 130, 300):
        counted[:1].view(torch.int32).fill_(tokens)
        d = torch.ones(300, 100, device="cuda")
        addresses = gemm.addresses | {"d": d.data_ptr(), "scale_w": counted[1:].data_ptr()}
        launch(torch.cuda.current_stream().cuda_stream, **addresses)
        torch.testing.assert_close(d[:tokens].double() - 1, expected[:tokens], rtol=0, atol=0.2)
        assert (d[tokens:] == 1).all()
