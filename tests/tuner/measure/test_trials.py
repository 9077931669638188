"""Files of trials, from the first release and from later ones."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.builders import sm90
from tests.tuner.synthetic import ENVIRONMENT
from tuner.measure import Outcome, Status
from tuner.measure.replay import ReplayMeasurer
from tuner.measure.trials import Trial, by_problem, read_trials, write_trials
from tuning_tables import InputError, Op, Problem, keys

PLAIN = Problem(Op.FP8_ROW, 16, 512, 256)
EIGHT = PLAIN._replace(dims=(("later", 8),))


def write(path, problem, time_us):
    outcome = Outcome(sm90(), Status.OK, time_us, 20.0, rounds=20)
    write_trials(path, [Trial(problem, 0, "race", outcome, "2026-01-01")], ENVIRONMENT)


@pytest.mark.parametrize("reader_knows_it", [True, False])
def test_files_with_and_without_a_dimension_are_read_together_and_kept_apart(tmp_path, monkeypatch, reader_knows_it):
    write(tmp_path / "old.parquet", PLAIN, 10.0)
    monkeypatch.setitem(keys.DIMENSIONS, "later", int)
    write(tmp_path / "new.parquet", EIGHT, 5.0), write(tmp_path / "newer.parquet", PLAIN._replace(m=1), 7.0)
    if not reader_knows_it:
        monkeypatch.delitem(keys.DIMENSIONS, "later")
    recording = ReplayMeasurer(read_trials([tmp_path]))
    assert [recording.race(each, [sm90()], 1)[0].time_us for each in (PLAIN, EIGHT, PLAIN._replace(m=1))] == [10, 5, 7]


def test_trials_of_a_later_op_are_passed_over_and_another_kind_of_file_is_refused(tmp_path):
    write(path := tmp_path / "trials.parquet", PLAIN, 10.0)
    stored = pq.read_table(path)
    pq.write_table(pa.concat_tables([stored, stored.set_column(0, "op", [["later_op"]])]), path)
    assert list(by_problem(read_trials([path]))) == [PLAIN]
    pq.write_table(stored.drop_columns("config"), path)
    with pytest.raises(InputError, match="no column config"):
        read_trials([path])
