"""Every field of a row reaches the prompt, the reward or the loss that it is for, or the row is named."""

import datetime
import json
import math
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_lm
from jaxrl_lm import UserError, inspect
from jaxrl_lm.config import resolve
from jaxrl_lm.data import read_table
from jaxrl_lm.training import set_up
from tests import tiny
from tests.helpers import roll_out

ROWS = Path(__file__).parent / "rows"
PAIR = {"prompt": "Q", "chosen": "a", "rejected": "b"}
QUESTION = {"question": "Q", "answer": "4"}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def plan_of(settings_for, one_device):
    def build(recipe, rows, **changes):
        config = resolve(jaxrl_lm.get_config(recipe), settings_for(data__path=rows, **changes))
        return set_up(config, datetime.date.today())

    return build


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("base"), "llama")
    tiny.write_tokenizer(folder, template=None)
    return folder


def test_dolly_has_its_context_in_the_prompt():
    [row] = inspect(ROWS / "dolly.jsonl")
    assert row["prompt"] == [user("Who won the cup?\nThe Otters beat the Herons in the final.")]
    assert row["responses"] == ["The Otters."]


def test_nectar_is_sorted_by_rank_and_equal_ranks_tie():
    assert inspect(ROWS / "nectar.jsonl")[0]["responses"] == ["A quince.", "Slate."]
    answers = [{"answer": text, "rank": rank} for text, rank in zip("abc", (2, 1, 2), strict=True)]
    [row] = read_table([{"prompt": "Q", "answers": answers}]).rows
    assert (row.responses, row.ranks) == (["b", "a", "c"], [0, 1, 1])


def prm800k(*steps, finish_reason="found_error"):
    steps = [
        {
            "completions": [{"text": text, "rating": rating, "flagged": None} for text, rating in rated.items()],
            "chosen_completion": chosen,
            "human_completion": written and {"text": written, "rating": None},
        }
        for rated, chosen, written in steps
    ]
    question = {"problem": "Q", "ground_truth_answer": "4", "pre_generated_steps": ["a", "b", "own"]}
    return {"labeler": "x", "question": question, "label": {"steps": steps, "finish_reason": finish_reason}}


def test_prm800k_follows_the_labellers_path():
    rows = [
        prm800k(({"a": 1}, 0, None), ({"b": 0}, 0, None), ({"other": 1, "own": -1}, None, None)),
        prm800k(({"x": -1, "a": 1}, 1, None), ({"y": -1}, None, "mine"), ({}, None, None)),
        prm800k(({"a": None}, None, None)),
        prm800k(({"a": 1}, 0, None), finish_reason="bad_problem"),
    ]
    table = read_table(rows)
    assert [(row.prompt, row.responses, row.logged[0][0], row.columns["answer"]) for row in table.rows] == [
        ("Q", ["a\nb\nown"], [1, 1, 0], "4"),
        ("Q", ["a\nmine"], [1, 1], "4"),
    ]
    assert "2 dropped: no step is rated" in table.summary()
    assert "2 rate alternative steps, which are not trained on" in table.summary()
    with pytest.raises(UserError, match="row 1: step 1 needs a text and a rating"):
        read_table([prm800k(({"a": 1}, 3, None))])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("swift.csv", "Query,Response,Rejected response\n1.50,2.50,3\n"),
        ("shp.csv", "history,human_ref_A,human_ref_B,labels\n1.50,3,2.50,0\n"),
        ("helpsteer.csv", "context,response1,response2,overall_preference\n1.50,3,2.50,2\n"),
    ],
)
def test_csv_keeps_the_texts_of_other_layouts_as_they_are_written(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    [row] = inspect(tmp_path / name)
    assert (row["prompt"], row["responses"]) == ("1.50", ["2.50", "3"])


def test_verls_label_is_the_answer_and_leaves_the_rows_identity_alone():
    rows = read_table(ROWS / "verl.parquet").rows
    assert [row.columns["answer"] for row in rows] == ["42", "17"]
    assert list(rows[0].own_columns) == ["data_source", "ability", "reward_model", "extra_info"]


@pytest.mark.parametrize("as_text", [False, True])
def test_a_mapped_column_may_be_nested(as_text):
    info = {"Texts": ["Q", "R"], "gold": {"a.b": 0}}
    rows = [{"info": json.dumps(info) if as_text else info}]
    [row] = inspect(rows, columns={"prompt": "info.texts.1", "answer": "info.gold.a.b"})
    assert row == {"prompt": "R", "responses": [], "answer": 0, **rows[0]}
    with pytest.raises(UserError, match=r"no column 'info.glod' .* Did you mean info.gold"):
        inspect([{"prompt": "Q", "info": info}], columns={"answer": "info.glod"})


def test_arguments_in_parquet_do_not_gain_the_keys_of_other_rows():
    calls = [row["responses"][0][0]["tool_calls"][0]["function"] for row in inspect(ROWS / "tool_calls.parquet")]
    assert [call["arguments"] for call in calls] == [{"port": "Oban"}, {"a": 1, "b": 2}]


_FLAT = st.dictionaries(st.sampled_from("abc"), st.integers(0, 9), min_size=1)
_NESTED = st.fixed_dictionaries({"n": st.just(1)}, optional={"one": _FLAT, "many": st.lists(_FLAT, max_size=2)})


@settings(max_examples=25, derandomize=True)
@given(st.lists(_NESTED, min_size=1, max_size=3))
def test_nested_columns_come_back_from_parquet_as_they_were(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("nested") / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": "Q", "info": x} for x in values]), path)
    assert [row["info"] for row in inspect(path)] == values


def test_a_null_in_json_is_the_rows_own():
    assert inspect([{"prompt": "Q", "info": {"a": None}}])[0]["info"] == {"a": None}


@pytest.mark.parametrize(
    "media",
    [
        {"images": ["a.png"]},
        {"Image": "a.png"},
        {"image_1": {"path": "a.png"}},
        {"videos": [["a.png"]]},
        {"audio_path": "a.wav"},
        {"photo": {"bytes": b"\x89PNG", "path": None}},
    ],
)
def test_a_row_with_other_media_is_refused(media):
    [key] = media
    rows = [QUESTION | {"images": []}, QUESTION | {"image": None}, QUESTION | media]
    with pytest.raises(UserError, match=f"row 3: '{key}' holds images, video or audio"):
        inspect(rows)


def test_a_column_can_be_set_aside():
    rows = [QUESTION | {"image": "python:3", "context": "C"}]
    [row] = inspect(rows, columns={"unused_image": "image", "unused_context": "context"})
    assert row["prompt"] == "Q"


def test_an_environment_gets_its_problems_as_they_are():
    problem = {"query": "Q", "context": "hidden", "image": "python:3"}
    [row] = read_table([problem], needs_prompt=False).rows
    assert (row.prompt, row.columns) == ("", problem)


@pytest.mark.parametrize("field", [{"context": "Otters won."}, {"history": [["Hi", "Hello"]]}, {"input": "x"}])
def test_a_field_that_a_finished_prompt_lacks_is_refused_unless_a_reward_can_take_it(plan_of, field):
    [key] = field
    rows = [PAIR | {"prompt": "Otters  won.", "context": "Otters won."}, PAIR | field]
    with pytest.raises(UserError, match=f"row 2: the prompt lacks the text of '{key}'"):
        plan_of("dpo", rows)
    summary = plan_of("grpo", rows, reward__fn="tests.helpers:vowels").data.summary
    assert f"1 have '{key}', which is not in their prompt (row 2)" in summary


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("row", "chat", "resolved", "text"),
    [
        (QUESTION, None, True, "<|start|>user\nQ<|end|>\n<|start|>assistant\n"),
        ({"problem": "Q", "solution": "4"}, None, True, "<|start|>user\nQ<|end|>\n<|start|>assistant\n"),
        (
            PAIR | {"system": "S"},
            None,
            True,
            "<|start|>system\nS<|end|>\n<|start|>user\nQ<|end|>\n<|start|>assistant\n",
        ),
        (QUESTION, False, False, "Q"),
        (PAIR, None, False, "Q"),
    ],
)
def test_questions_go_through_the_chat_template_by_default(plan_of, row, chat, resolved, text, stream):
    setup = plan_of("sft", [row], data__chat=chat, data__stream=stream, eval__path=[PAIR])
    assert setup.config.data.chat is resolved
    assert setup.data.train[0].group.prompt == setup.policy.tokenizer.encode_prompt(text)
    assert setup.data.held_out[0].row.prompt == ([user("Q")] if resolved else "Q")


def test_without_a_template_questions_stay_text_and_a_system_column_is_refused(plan_of, base_model):
    setup = plan_of("sft", [QUESTION], model__path=str(base_model))
    assert (setup.config.data.chat, setup.data.train[0].row.prompt) == (False, "Q")
    with pytest.raises(UserError, match="row 2: 'system' reaches the model through a chat template"):
        plan_of("sft", [PAIR, PAIR | {"system": "S"}], model__path=str(base_model))


@pytest.mark.parametrize(("chat", "prompt"), [(None, [user("Q")]), (False, "Q")])
def test_score_generate_and_evaluate_ask_as_training_does(llama, one_device, chat, prompt):
    model, options = jaxrl_lm.load_model(llama), {"chat": chat, "max_new_tokens": 1}
    assert jaxrl_lm.score([QUESTION], model, chat=chat)[0]["prompt"] == prompt
    assert jaxrl_lm.generate([QUESTION], model, **options)[0]["prompt"] == prompt
    assert jaxrl_lm.evaluate([QUESTION], model, **options).samples[0]["prompt"] == prompt


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "keys",
    [("score_chosen", "score_rejected"), ("chosen_score", "rejected_score"), ("chosen_rating", "rejected_rating")],
)
def test_pairs_with_equal_scores_are_ties(plan_of, keys, stream):
    rows = [PAIR | dict(zip(keys, scores, strict=True)) for scores in ((8, 7), (7, 7.0), ("7.5", "7.50"))]

    def ranks(**changes):
        return [x.row.ranks for x in plan_of("dpo", rows, data__stream=stream, **changes).data.train]

    assert ranks() == [[0, 1]]
    assert ranks(data__drop_ties=False) == [[0, 1], [0, 0], [0, 0]]
    assert ranks(data__keep_pair_order=True) == [[0, 1]] * 3


def test_sampling_asks_a_conversation_up_to_the_reply_that_it_awaits(plan_of):
    reply = {"role": "assistant", "content": "A"}
    first, again, shown = [user("Q")], [user("Q"), reply, user("R")], [user("Q"), reply | {"weight": 0}, user("R")]
    rows = [{"messages": x} for x in (first, again, [*shown, reply], [*again, reply])]
    train = plan_of("grpo", rows, reward__fn="tests.helpers:vowels").data.train
    assert ["".join(x["content"] for x in example.row.prompt) for example in train] == ["Q", "QAR", "QAR", "Q"]
    with pytest.raises(UserError, match="row 1: this method needs 1 response"):
        plan_of("sft", rows)


def test_helpsteer3_ties_are_dropped(plan_of):
    rows = [{"context": [user("Q")], "response1": "a", "response2": "b", "overall_preference": x} for x in (0, 3)]
    assert [x.row.responses for x in plan_of("dpo", rows).data.train] == [["b", "a"]]


@pytest.mark.skipif("JAXRL_LM_TEST_DATA" not in os.environ, reason="needs the public data")
def test_no_tie_of_ultrafeedback_is_kept():
    path = Path(os.environ["JAXRL_LM_TEST_DATA"], "ultrafeedback_binarized_messages.jsonl")
    with path.open(encoding="utf-8") as file:
        rows = list(map(json.loads, file))
    table = read_table(path)
    table.drop_identical()
    useful = [x["score_chosen"] != x["score_rejected"] and x["chosen"] != x["rejected"] for x in rows]
    assert [row.number for row in table.rows] == [number for number, x in enumerate(useful, 1) if x]


def test_a_margin_written_as_text_counts(settings_for, one_device, tmp_path):
    rows = [PAIR | {"margin": "5"}, PAIR | {"margin": 5}]
    run = jaxrl_lm.train("reward_model", tmp_path, settings_for(data__path=rows, steps=1, batch_size=2))
    assert run.metrics[0]["loss"] == pytest.approx(math.log(1 + math.exp(5)), abs=1e-4)


def test_a_column_that_a_loss_takes_is_found_in_any_letter_case(plan_of, tmp_path):
    (tmp_path / "a.csv").write_text("Prompt,Chosen,Rejected,Margin\nQ,a,b,5\nR,a,b,0.5\n")
    setup = plan_of("reward_model", str(tmp_path / "a.csv"))
    assert roll_out(setup, setup.data.train).arrays["data_margin"][:2].tolist() == [5, 0.5]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize("value", ["n/a", None, math.nan, {"a": 1}, "1,5"])
def test_a_value_that_a_loss_cannot_take_is_named(plan_of, value, place, stream):
    rows = [PAIR | {"margin": value if i == place else "5"} for i in range(3)]
    with pytest.raises(UserError, match=f"row {place + 1}: the method takes data_margin, so 'margin' must be a finite"):
        plan_of("reward_model", rows, data__stream=stream)


def test_one_word_in_a_csv_column_is_named(plan_of, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,chosen,rejected,margin\nQ,a,b,5\nR,a,b,n/a\n")
    with pytest.raises(UserError, match=r"a\.csv, line 3: .* not 'n/a'"):
        plan_of("reward_model", str(tmp_path / "a.csv"))


@pytest.mark.parametrize("key", ["Chosen Rating", "chosen-rating", "chosen_rm_score", "rewards_chosen"])
def test_ties_are_told_under_other_names_and_spellings(key):
    other = key.replace("Chosen", "Rejected").replace("chosen", "rejected")
    table = read_table([PAIR | {key: 3, other: 3.0}, PAIR | {key: 4, other: 3}])
    assert [row.ranks for row in table.rows] == [[0, 0], [0, 1]]


@pytest.mark.parametrize("keys", [("instruction", "output"), ("prompt", "completion")])
def test_a_copy_of_the_response_is_no_context(keys):
    table = read_table([dict(zip(keys, ("Tell a story.", "Once."), strict=True)) | {"story": "Once."}])
    assert "Once." not in str(table.rows[0].prompt)
    assert not table.left_out
