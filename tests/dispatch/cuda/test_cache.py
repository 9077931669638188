import multiprocessing
import time
from functools import partial

import pytest

from dispatch.cuda import cache
from dispatch.cuda.nvrtc import Program
from dispatch.errors import BuildError

SOURCE = 'extern "C" __global__ void fill(int* out) { *out = VALUE; }'


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISPATCH_CACHE_DIR", str(tmp_path / "cache"))


def noted_build(log):
    with log.open("a") as file:
        file.write("built\n")
    time.sleep(0.3)
    return cache.Binary(b"image", "entry")


def rank(start, log):
    start.wait()
    assert cache.cached("key", partial(noted_build, log)).image == b"image"


def test_eight_ranks_build_a_kernel_once_between_them(tmp_path):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(8)
    ranks = [context.Process(target=rank, args=(start, tmp_path / "log")) for _ in range(8)]
    for each in ranks:
        each.start()
    assert [(each.join(), each.exitcode)[1] for each in ranks] == [0] * 8
    assert (tmp_path / "log").read_text() == "built\n"


def test_the_key_holds_the_source_the_flags_and_the_target():
    programs = [(SOURCE, "sm_89", 1), (SOURCE + " ", "sm_89", 1), (SOURCE, "sm_90a", 1), (SOURCE, "sm_89", 2)]
    assert len({Program(source, "fill", arch, {"VALUE": value}, {}).key for source, arch, value in programs}) == 4


def test_a_damaged_entry_costs_one_warning_and_is_built_again(caplog):
    program = Program(SOURCE, "fill", "sm_89", {"VALUE": 1}, {})
    sound, path = program.build(), cache.kernel_folder() / f"{program.key}.bin"
    path.write_bytes(path.read_bytes()[:-9])
    assert program.build() == cache.peek(program.key) == sound
    assert len(caplog.records) == 1


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file is in the way")
    for value in (1, 2):
        assert Program(SOURCE, "fill", "sm_89", {"VALUE": value}, {}).build().image
    assert len(caplog.records) == 1


@pytest.mark.gpu
def test_a_kernel_built_again_still_has_the_compilers_report():
    program = Program(SOURCE, "fill", "sm_89", {"VALUE": 1}, {})
    first = program.build()
    (cache.kernel_folder() / f"{program.key}.bin").unlink()
    assert program.build().registers == first.registers > 0


@pytest.mark.parametrize(("release", "expected"), [("12.8", False), ("12.9", True), ("12.10", True), ("13.0", True)])
def test_the_compilers_own_cache_is_off_where_it_has_one(monkeypatch, release, expected):
    monkeypatch.setattr("dispatch.cuda.nvrtc.version", lambda: release)
    assert ("--no-cache" in Program(SOURCE, "fill", "sm_89", {}, {}).options) == expected


def test_a_compiler_error_is_ours():
    with pytest.raises(BuildError, match="VALUE"):
        Program(SOURCE, "fill", "sm_89", {}, {}).build()


def test_a_kernel_that_cannot_be_written_is_still_compiled_only_once(tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    program = Program(SOURCE, "fill", "sm_89", {"VALUE": 1}, {})
    assert program.build() is program.build() is cache.peek(program.key)
