"""Streamed data against the same data held in memory."""

import datetime
import json
import shutil
import sys
import tempfile
import tracemalloc

import pytest

import jaxrl_lm
from jaxrl_lm import UserError
from jaxrl_lm.config import resolve
from jaxrl_lm.data import _table, inspected_rows, read_table
from jaxrl_lm.training import set_up
from tests import tiny
from tests.data.test_schemas import CASES
from tests.data.test_sources import PAIRS, WRITERS, save
from tests.helpers import COMMAND, flags, roll_out, run, without_timing

LONG = {"prompt": "p" * 40, "chosen": "a", "rejected": "b" * 40}
SAME_WHEN_CUT = {"prompt": "q", "chosen": "x" * 50, "rejected": "x" * 49 + "y"}
ROWS = [*tiny.PAIRS[:3], LONG, tiny.PAIRS[0] | {"rejected": "red"}, SAME_WHEN_CUT, *tiny.PAIRS[3:]]


@pytest.fixture
def plan_of(settings_for, one_device):
    def build(recipe="dpo", **changes):
        settings = settings_for(**{"data__path": ROWS, "max_length": 32, "data__stream": True, **changes})
        return set_up(resolve(jaxrl_lm.get_config(recipe), settings), datetime.date.today())

    return build


@pytest.mark.parametrize("rows", [ROWS, tiny.SCORED, *([case[0]] * 2 for case in CASES)])
def test_streamed_rows_are_the_same_rows(rows):
    held, streamed = (read_table(rows, stream=stream) for stream in (False, True))
    for table in (held, streamed):
        table.drop_identical()
    assert streamed.digest and not held.digest
    assert (list(streamed.rows), streamed.summary(), streamed.columns) == (held.rows, held.summary(), held.columns)


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "csv", "parquet", "json"])
def test_a_large_file_is_not_held_in_memory(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(_table, "STREAM_CHARACTERS", 100_000)
    rows = [PAIRS[0] | {"id": f"{i}:" + "é." * 5000} for i in range(400)]
    path = save(tmp_path, f"rows.{kind}", WRITERS[kind.removesuffix(".gz")](rows))
    tracemalloc.start()
    try:
        same = [x["id"] == row["id"] for x, row in zip(inspected_rows(path, None), rows, strict=True)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert all(same) and peak < 2_000_000


def test_every_row_is_checked_before_training(plan_of):
    rows = tiny.PAIRS * 100
    with pytest.raises(UserError, match="row 801: 'rejected' is missing"):
        plan_of(data__path=[*rows, {"prompt": "a", "chosen": "b"}, *rows])
    rows = tiny.SCORED[:1] * 800
    with pytest.raises(UserError, match="row 801: this method needs 2"):
        plan_of(data__path=[*rows, tiny.SCORED[1], *rows])
    rows = [{"prompt": "a", "completion": "b", "label": True, "score": 1}] * 800
    with pytest.raises(UserError, match="row 801: label is false"):
        plan_of("sft", data__path=[*rows, rows[0] | {"label": False}, *rows])
    with pytest.raises(UserError, match="row 801: each response needs one finite number"):
        plan_of("tbrm", source="data", group_size=1, data__path=[*rows, rows[0] | {"score": "high"}, *rows])


def test_rows_are_accounted_for_once_as_they_are_met(plan_of, capsys):
    held, data = plan_of(data__stream=False).data, plan_of().data
    assert [x.group for x in data.train if not x.dropped] == [x.group for x in held.train]
    assert "11 rows read, 10 kept, 1 dropped" in data.summary and "of 10, 1 would be dropped" in data.summary
    steps, position = [], 0
    for _ in range(2 * data.order.batches_per_epoch):
        examples, position = data.draw(position)
        steps.append(data.report_cuts(examples))
    said = capsys.readouterr().err
    assert said.count("data.path, row 6: dropped, as the responses have the same tokens") == 1
    assert said.count("data.path, row 4: truncated, as a response lost its end") == 1
    *lines, last = data.stream.final_summary(steps).splitlines()
    assert sorted(lines) == sorted(held.summary.splitlines()) and "2 drawn rows were dropped and 2 truncated" in last


def test_rows_that_were_prepared_are_not_tokenised_again(plan_of, monkeypatch):
    data = plan_of().data
    expected = [x.group for x in data.draw(4)[0]]
    data.prefetch(4)
    monkeypatch.setattr(data.stream, "_encoder", None)
    assert [x.group for x in data.draw(4)[0]] == expected


def test_a_row_that_the_template_refuses_is_dropped_unless_the_sample_has_it(plan_of, gpt2, tmp_path, capsys):
    model = tiny.write_tokenizer(shutil.copytree(gpt2, tmp_path / "model"), template=None)
    rows, odd = tiny.PAIRS * 100, tiny.PAIRS[0] | {"prompt": [{"role": "user", "content": "a"}]}
    with pytest.raises(UserError, match=r"row 1: .*no chat template"):
        plan_of(model__path=model, data__path=[odd, *rows])
    data = plan_of(model__path=model, data__path=[rows[0], odd, *rows]).data
    assert data.report_cuts(data.train[:4]) == {"dropped_rows": 1, "truncated_rows": 0}
    assert "row 2: dropped, as the text is given as messages" in capsys.readouterr().err


def test_shapes_hold_any_row_and_the_same_prompts_are_held_out(plan_of):
    rows = [row | {"prompt": str(i)} for i, row in enumerate(tiny.PAIRS * 100)]
    rows[401] = {"prompt": "", "chosen": "a" * 99, "rejected": "b"}
    held, streamed = (plan_of(data__path=rows, eval__holdout=7, data__stream=x) for x in (False, True))
    assert streamed.rollouts.spec.shape == held.rollouts.spec.shape == (4, 2, 31)
    assert streamed.buckets.largest[-1].length >= 32
    assert streamed.data.held_out == held.data.held_out and len(streamed.data.train) == 793
    assert [x.group for x in streamed.data.draw(900)[0]] == [x.group for x in held.data.draw(900)[0]]


def test_a_stream_has_mismatched_responses_and_rewards(plan_of):
    rows = [{"prompt": p, "completion": c, "label": True} for p, c in ("ax", "ay", "by", "cz")]
    setup = plan_of("kto", data__path=rows)
    others = [group.trajectories[1].tokens for group in roll_out(setup, setup.data.train[:]).groups]
    assert [setup.policy.tokenizer.decode(x, [tiny.EOS]) for x in others] == list("zzxy")
    with pytest.raises(UserError, match="different prompts"):
        plan_of("kto", data__path=rows[:2])
    rows = [{"prompt": "a", "completion": text, "turn_rewards": [len(text)]} for text in ("x" * 40, "yz")]
    setup = plan_of("tbrm", source="data", group_size=1, data__path=rows)
    arrays = roll_out(setup, setup.data.train[:]).arrays
    assert arrays["reward"][:2, 0, :3].tolist() == [[0, 0, 2], [0, 0, 0]] and arrays["mask"].sum() == 3
    assert arrays["prompt_id"].tolist() == [1, -1, -1, -1], "the row that was dropped has no group"
    setup = plan_of("tbrm", source="data", group_size=1, data__path=rows, reward__fn="tests.helpers:vowels")
    assert roll_out(setup, setup.data.train[:]).arrays["reward"].sum((1, 2)) == pytest.approx([0.02, 0, 0, 0])
    assert not roll_out(setup, setup.data.train[:1]).arrays["mask"].any()


def test_a_file_is_read_once_and_any_edit_changes_its_fingerprint(plan_of, tmp_path):
    rows = tiny.PAIRS * 100
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    data = plan_of(data__path=path).data
    assert plan_of(data__path=path).data.fingerprints == data.fingerprints
    tiny.write_jsonl(path, [rows[0], rows[1] | {"chosen": " It is 4444."}, *rows[2:]])
    assert plan_of(data__path=path).data.fingerprints != data.fingerprints
    assert data.train[1].row.responses[0] == " It is four."


def test_no_room_for_the_copy_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(UserError, match="Set TMPDIR"):
        read_table(ROWS, stream=True)


@pytest.mark.verify
def test_a_streamed_run_resumes_exactly_and_reports_its_total(settings_for, tmp_path, one_device, capsys):
    def train(workdir, steps):
        settings = settings_for(data__path=ROWS, data__stream=True, max_length=32, steps=steps, eval__samples=1)
        return without_timing(jaxrl_lm.train("dpo", tmp_path / workdir, settings).metrics)

    whole, _ = train("whole", 6), train("resumed", 4)
    capsys.readouterr()
    assert train("resumed", 6) == whole and sum(x["dropped_rows"] for x in whole[:3]) == 1
    assert "In all 6 steps, 2 drawn rows were dropped and 2 truncated" in capsys.readouterr().err


# A process inherits its parent's peak memory, so a small one stands between pytest and the command.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print([round(usage.ru_utime + usage.ru_stime, 1), usage.ru_maxrss * 1024])
"""


def cost(command):
    """CPU seconds and peak bytes of a command."""
    return json.loads(run([sys.executable, "-c", METER, *command]).stdout)


@pytest.mark.verify
@pytest.mark.full_size
def test_two_gigabytes_cost_linear_time_and_little_memory(settings_for, tmp_path):
    path, costs = tmp_path / "pairs.jsonl", {}
    try:
        for number, rows in enumerate((70_000, 70_000, 700_000)):  # The first compiles, which would hide the rest.
            with path.open("w") as file:
                for i in map("{:06}".format, range(rows)):  # Ten times the rows are ten times the bytes.
                    row = {"prompt": f"Q{i}: why? " * 50, "chosen": f" Yes, {i}." * 100, "rejected": f" No, {i}!" * 100}
                    file.write(json.dumps(row) + "\n")
            train = ["train", "dpo", "--workdir", tmp_path / str(number), *flags(settings_for(data__path=path))]
            costs[rows] = cost([*COMMAND, *train]), cost([*COMMAND, "inspect", path])
            print(f"{rows} rows, {path.stat().st_size} bytes; seconds and bytes of train and inspect: {costs[rows]}")
        assert path.stat().st_size > 2e9
    finally:
        path.unlink()
    for (short, low), (long, high) in zip(*costs.values(), strict=True):
        assert long < 12 * short and high < low + 200e6
