import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_lm import UserError, inspect
from jaxrl_lm.data import read_table

ASK, MORE = ({"role": "user", "content": text} for text in ("Q", "More"))
YES, NO = ({"role": "assistant", "content": text} for text in ("Yes", "No"))
SYSTEM = {"role": "system", "content": "S"}
HUMAN, GPT_YES, GPT_NO = ({"from": x, "value": y} for x, y in (("human", "Q"), ("gpt", "Yes"), ("gpt", "No")))
HH = "\n\nHuman: Q\n\nAssistant: No\n\nHuman: More\n\nAssistant:"
PAIR = {"chosen": "Yes", "rejected": "No"}

CASES = [
    ({"chosen": "It is blue.", "rejected": "It is black."}, "It is", [" blue.", " black."], {}),
    ({"chosen": "Q:\nA b", "rejected": "Q:\nA"}, "Q:\nA", [" b", ""], {}),
    ({"chosen": "天是蓝的", "rejected": "天是绿的"}, "天是", ["蓝的", "绿的"], {}),
    ({"chosen": f"{HH} I can", "rejected": f"{HH} I won't"}, HH, [" I can", " I won't"], {}),
    ({"chosen": f"{HH} a{HH} b", "rejected": f"{HH} c"}, HH, [f" a{HH} b", " c"], {}),
    ({"conversations": [HUMAN, GPT_YES], "system": "S"}, [SYSTEM, ASK], [[YES]], {"system": "S"}),
    ({"conversations": [HUMAN], "chosen": GPT_YES, "rejected": GPT_NO}, [ASK], [[YES], [NO]], {}),
    ({"messages": [ASK, NO, MORE], **PAIR}, [ASK, NO, MORE], ["Yes", "No"], {}),
    ({"messages": [SYSTEM, ASK]}, [SYSTEM, ASK], [], {}),
    ({"messages": [ASK, NO, MORE, YES], "label": False}, [ASK, NO, MORE], [[YES]], {"label": False}),
    ({"prompt": "Q", "completion": "No", "label": 0}, "Q", ["No"], {"label": False}),
    ({"prompt": "Q", "completion": "No", "label": " Yes"}, "Q", ["No"], {"label": True}),
    ({"prompt": "Q", "completion": "No", "label": 0.3}, "Q", ["No"], {"label": 0.3}),
    ({"text": "T", "label": 0}, "", ["T"], {"label": 0}),
    ({"instruction": "Q", "input": "", "output": "Yes", "text": "Q Yes"}, [ASK], ["Yes"], {}),
    ({"instruction": "Q", "input": "x", "output": "No"}, [ASK | {"content": "Q\nx"}], ["No"], {}),
    ({"instruction": "More", "history": [["Q", "No"]], **PAIR}, [ASK, NO, MORE], ["Yes", "No"], {}),
    ({"instruction": "Q", "output": ["Yes", "No"]}, [ASK], ["Yes", "No"], {}),
    ({"instruction": "Q", "output": "No", "kto_tag": False}, [ASK], ["No"], {"label": False}),
    ({"instruction": "Z", "chosen": [ASK, YES], "rejected": [ASK, NO]}, [ASK], [[YES], [NO]], {"instruction": "Z"}),
    ({"input": {"messages": [ASK]}, "preferred_output": [YES], "non_preferred_output": [NO]}, [ASK], [[YES], [NO]], {}),
    ({"prompt": [ASK | {"content": [{"type": "text", "text": "Q"}], "name": None}]}, [ASK], [], {}),
    ({"problem": "Q", "solution": "So 4", "answer": 4}, "Q", ["So 4"], {"solution": "So 4", "answer": 4}),
    ({"problem": "Q", "solution": "", "answer": 4}, "Q", ["4"], {"solution": "", "answer": 4}),
    ({"input": "Q", "output": "Yes"}, "Q", ["Yes"], {"output": "Yes"}),
    ({"query": "More", "response": "Yes", "history": [["Q", "No"]]}, [ASK, NO, MORE], ["Yes"], {"response": "Yes"}),
    ({"context": "C", "question": "Q", "input": "x", "answer": "A"}, "C\nQ\nx", ["A"], {"answer": "A"}),
    ({"contexts": ["C", "D"], "question": "Q"}, "C\nD\nQ", [], {}),
    ({"body": "C", "question": "Q"}, "C\nQ", [], {}),
    ({"passage": "C" * 20, "question": "C" * 20 + "?"}, "C" * 20 + "?", [], {"passage": "C" * 20}),
    ({"instruction": "Q", "context": "C", "output": "Yes"}, [ASK | {"content": "Q\nC"}], ["Yes"], {}),
    ({"instruction": "Q", "system_prompt": "S"}, [SYSTEM, ASK], [], {"system_prompt": "S", "system": "S"}),
    ({"conversation": [{"human": "Q", "assistant": "Yes"}]}, [ASK], [[YES]], {}),
    ({"messages": [ASK, NO, MORE, YES], "rejected_response": "No"}, [ASK, NO, MORE], [[YES], [NO]], {}),
    ({"messages": [ASK, YES], "rejected_response": [NO]}, [ASK], [[YES], [NO]], {}),
    ({"messages": [ASK, YES], "rejected_messages": [ASK, NO]}, [ASK], [[YES], [NO]], {}),
    ({"query": "Q", "response": "Yes", "rejected_response": "No"}, "Q", ["Yes", "No"], {}),
    ({"prompt": "Q", "chosen_response": "Yes", "rejected_response": "No"}, "Q", ["Yes", "No"], {}),
    ({"prompt": "Q", "responses": ["No", "Yes"], "ranks": [2, 1]}, "Q", ["Yes", "No"], {"ranks": [1, 2]}),
    (
        {"context": [ASK], "completions": [{"rank": 1, "completion": [NO]}, {"rank": 0, "completion": [YES]}]},
        [ASK],
        [[YES], [NO]],
        {"ranks": [0, 1]},
    ),
    *(
        (
            {"context": [ASK], "response1": first, "response2": second, "overall_preference": preference},
            [ASK],
            ["Yes", "No"],
            {"overall_preference": preference, "ranks": [0, 1]},
        )
        for first, second, preference in (("Yes", "No", -2), ("No", "Yes", 1))
    ),
    ({"history": "Q", "human_ref_A": "Yes", "human_ref_B": "No", "labels": 1}, "Q", ["Yes", "No"], {}),
    (
        {"history": "Q", "human_ref_A": "No", "human_ref_B": "Yes", "labels": 0, "score_A": 3, "score_B": 9},
        "Q",
        ["Yes", "No"],
        {"score_chosen": 9, "score_rejected": 3},
    ),
    ({"question": "Q", "answer": 4}, "Q", ["4"], {"answer": 4}),
    ({"question": "Q", "answer": ["a", "b"]}, "Q", [], {"answer": ["a", "b"]}),
    ({"system": "S", "question": "Q", **PAIR}, [SYSTEM, ASK], ["Yes", "No"], {"system": "S"}),
    ({"prompt": "Q", "completions": ["No", "Yes"], "rewards": [0, 1]}, "Q", ["Yes", "No"], {"rewards": [1, 0]}),
    ({"prompt": "Q", "completions": ["a"], "labels": [True]}, "Q", ["a"], {"completions": ["a"], "labels": [True]}),
    (
        {"instruction": "Q", "completions": [{"response": x, "overall_score": len(x)} for x in ("No", "Yes")]},
        [ASK],
        ["Yes", "No"],
        {"scores": [3.0, 2.0]},
    ),
    (
        {"question": "Q", **{x.lower() + "_model": {"solution": x, "is_correct": x == "Yes"} for x in ("No", "Yes")}},
        "Q",
        ["Yes", "No"],
        {"scores": [1.0, 0.0]},
    ),
]


def shouted(value):
    if isinstance(value, dict):
        return {key.upper(): shouted(x) for key, x in value.items()}
    return list(map(shouted, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(("row", "prompt", "responses", "columns"), CASES)
def test_layouts_of_other_tools_in_any_letter_case(row, prompt, responses, columns):
    before = json.dumps(row)
    assert json.dumps(inspect([row])) == json.dumps([{"prompt": prompt, "responses": responses, **columns}])
    assert [(x["prompt"], x["responses"]) for x in inspect([shouted(row)])] == [(prompt, responses)]
    assert json.dumps(row) == before


@given(st.sampled_from(["Start ", HH]), *[st.lists(st.sampled_from(["a", "b", " ", "\n", "天", HH])).map("".join)] * 2)
def test_an_implicit_prompt_loses_no_character(start, first, second):
    [row] = read_table([{"chosen": start + first, "rejected": start + second}]).rows
    assert [row.prompt + x for x in row.responses] == [start + first, start + second]
    assert row.prompt.startswith(start.rstrip())


@given(st.sampled_from([case[0] for case in CASES]), st.data())
def test_a_row_with_a_wrong_value_is_read_or_refused_by_number(row, data):
    values = st.sampled_from([None, 1, "", [], {}, [1], [[1]], [{}], ASK, [YES], [{"response": 1}], {"solution": []}])
    changed = row | data.draw(st.dictionaries(st.sampled_from(sorted(row)), values, min_size=1, max_size=2))
    try:
        assert "; 2 rows read" in read_table([row, changed]).summary()
    except UserError as error:
        assert str(error).startswith("the data, row ")


def test_an_implicit_prompt_ends_at_the_last_shared_marker_and_useless_pairs_are_counted(capsys):
    shared = f"\n\nHuman: Hi\n\nAssistant: Hello{HH}"
    endings = [(" Take a bus", " Take a bus home"), (" I say\n\nAssistant: a", " I say so"), (" Same", " Same")]
    rows = [{"chosen": shared + chosen, "rejected": shared + rejected} for chosen, rejected in endings]
    rows.insert(0, {"chosen": f"{HH} a", "rejected": "\n\nHuman: Z\n\nAssistant: a"})
    assert inspect(rows) == [{"prompt": shared, "responses": list(x)} for x in endings[:2]]
    assert capsys.readouterr().err.splitlines() == [
        "the data: preference pairs (HH transcripts); 4 rows read, 2 kept, 2 dropped",
        "  1 dropped: the two sides share no prompt (row 1)",
        "  1 dropped: the responses are identical (row 4)",
    ]


@pytest.mark.parametrize(
    ("good", "unshared"),
    [
        ({"chosen": "It is", "rejected": "It was"}, PAIR),
        ({"chosen": [ASK, YES], "rejected": [ASK, NO]}, {"chosen": [ASK, YES], "rejected": [MORE, NO]}),
    ],
)
def test_pairs_without_a_shared_prompt_are_dropped_unless_the_prompt_seems_to_be_missing(good, unshared):
    assert "1 dropped: the two sides share no prompt (row 2)" in read_table([good, unshared]).summary()
    for rows in ([unshared, good, unshared], [unshared, {"prompt": "Q", **PAIR}]):
        with pytest.raises(UserError, match=r"row 1: .*(begin alike|the same for all)"):
            read_table(rows)


LABELLED = {"prompt": "Q", "completion": "a", "label": True}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"prompt": "Q", **PAIR}, {"chosen": "It is", "rejected": "It was"}], "'prompt' is missing .* in this row"),
        ([{"input": "Q", "chosen": "It is", "rejected": "It was"}], "'input' may hold it"),
        ([{"chosen": "apple", "rejected": "avocado"}], "do not begin alike"),
        ([{"chosen": HH, "rejected": "\n\nHuman: Z\n\nAssistant: a"}], "transcripts must be the same"),
        ([{"instruction": "a", "question": "b", **PAIR}], "either 'instruction' or 'question'"),
        ([{"instruction": "a", "history": [["b"]], **PAIR}], "'history' must be"),
        ([{"question": "a", "answer": "b"}, {"question": "a", "answer": None}], "layout of prompts"),
        ([{"input": {"messages": [ASK]}, "preferred_output": [YES]}], "needs .* non_preferred_output"),
        ([{"conversations": [HUMAN, GPT_YES], **PAIR}], "must end before a reply"),
        ([{"messages": [SYSTEM, ASK, YES], "system": "Z"}], "'system' differs"),
        ([{"prompt": [ASK | {"content": [{"type": "image"}]}]}], "may hold only text"),
        ([{"prompt": "Q", "responses": [{"text": "a", "score": 1}, {"text": "b"}]}], "response 2 needs a finite"),
        ([{"question": "Q", "choices": ["red", "blue"], "answer": 1}], "'question' lacks its 'choices'"),
        ([{"question": "Q", "context": {"sentences": ["a"]}}], "'context' belongs in the prompt"),
        ([{"problem": "a", "query": "b"}], "either 'problem' or 'query'"),
        ([{"messages": [ASK], "rejected_response": "No"}], "end with the chosen reply"),
        ([{"prompt": "Q", "answers": [{"answer": "a", "rank": 1}, {"answer": "b"}]}], "response 2 needs .* 'rank'"),
        ([{"prompt": "Q", "responses": ["a", "b"], "ranks": [1]}], "'ranks' must have"),
        ([{"context": "Q", "response1": "a", "response2": "b"}], "needs 'overall_preference'"),
        ([{"history": "Q", "human_ref_A": "a", "human_ref_B": "b", "labels": 2}], "'labels' must be 1"),
        ([LABELLED, LABELLED | {"label": "ture"}], "'label' must be true or false.* 'ture'"),
        ([LABELLED, LABELLED | {"label": None}], "'label' must be true or false.* missing"),
    ],
)
def test_an_ambiguous_row_is_refused(rows, cause):
    with pytest.raises(UserError, match=f"row {len(rows)}: .*{cause}"):
        inspect(rows)


@pytest.mark.parametrize(
    ("odd", "note"),
    [
        ({"prompt": " "}, "have an empty prompt"),
        ({"rejected": ""}, "have an empty response"),
        ({"chosen": "Q a", "rejected": "Q b"}, "have responses that repeat the prompt"),
        ({"system": "S"}, "have 'system', which is not in their prompt"),
        ({"tools": [{"name": "f"}]}, "have 'tools', which is not in their prompt"),
        ({"score_chosen": 1, "score_rejected": 2}, "score the rejected response higher, and keep their order"),
    ],
)
def test_odd_rows_are_kept_and_counted(odd, note):
    row = {"prompt": "Q", **PAIR}
    assert read_table([row, row | odd]).summary().splitlines() == [
        "the data: preference pairs; 2 rows read, 2 kept, 0 dropped",
        f"  1 {note} (row 2)",
    ]


def test_an_empty_list_of_completions_is_dropped_and_other_labels_are_named():
    rows = [{"instruction": "Q", "completions": x} for x in ([], [{"response": "a", "overall_score": 1}])]
    assert "1 kept, 1 dropped\n  1 dropped: the list of completions is empty (row 1)" in read_table(rows).summary()
    summary = read_table([LABELLED | {"label": x} for x in (1, -1)]).summary()
    assert "label is not read as true or false. It holds 1, -1" in summary


def test_columns_are_mapped_and_swapped(tmp_path):
    swap = {"chosen": "rejected", "rejected": "chosen", "prompt": "query", "weight": "w"}
    rows = [{"Query": "Q", "prompt": "old", "w": 2, **PAIR}]
    assert inspect(rows, columns=swap) == [{"prompt": "Q", "responses": ["No", "Yes"], "weight": 2}]
    (tmp_path / "a.csv").write_text("Title\nAsk;Reply;Is good\n1;2;0\n")
    read = inspect(tmp_path / "a.csv", columns={"prompt": "ask", "completion": "Reply", "label": "Is good"})
    assert json.dumps(read) == json.dumps([{"prompt": "1", "responses": ["2"], "label": False}])
    for columns in ({"prompt": "Querry"}, {"weight": "Querry"}):
        with pytest.raises(UserError, match=r"no column 'Querry' to read as .* Did you mean Query"):
            inspect(rows, columns=columns)
    with pytest.raises(UserError, match="columns must map names"):
        inspect(rows, columns={"prompt": 1})
