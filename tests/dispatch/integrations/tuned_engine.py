"""What the tests of rows for an engine's own kernel share in both engines."""

from contextlib import contextmanager

import dispatch
from dispatch.backends import Call
from dispatch.backends.engine_moe.backend import engine_backend
from dispatch.backends.engine_moe.engine import replaced
from dispatch.backends.engine_moe.launch import EngineLaunch
from tests.builders import H100, table
from tests.dispatch.integrations.moe_checkpoints import ROUTING, K, N
from tests.engine_rows import engine_rows, layer, tiles
from tests.tuner.cpu_racer import CpuTimer
from tuner.measure.racer import Racer
from tuning_tables import Problem, merge_table
from tuning_tables.files import user_tables_dir

GROUP = 5
"""No engine would choose it."""


def tune_engine(engine, op, m=12):
    rows = engine_rows(layer(engine, op, N, K, ROUTING), {m: tiles(engine, 16, 64, group_m=GROUP)})
    merge_table(table(*rows), user_tables_dir())
    dispatch.reload()


@contextmanager
def launches(engine):
    """Gives a list that gains GROUP_SIZE_M at each launch of the engine's real kernel."""
    module, seen = engine_backend(engine).engine.kernels, []
    kernel = module.fused_moe_kernel

    class Watched:
        def __getitem__(self, grid):
            def launch(*arguments, **options):
                seen.append(options["GROUP_SIZE_M"])
                return kernel[grid](*arguments, **options)

            return launch

    with replaced(module, fused_moe_kernel=Watched()):
        yield seen


def tuners_verdict(engine, op, routing):
    """The tuner's check of the engine's kernel, and the launches that it made."""
    problem, racer = Problem.of(layer(engine, op, N, K, routing), 3), Racer(0, H100, CpuTimer())
    case, config = racer.case(problem), tiles(engine, 16, 128, group_m=GROUP)
    launch = EngineLaunch(engine_backend(engine).engine, config, Call.contiguous(problem), case.x.device)
    with launches(engine) as seen:
        return racer.check(case, case.kernel_gemm(launch, 0)).fault, set(seen)
