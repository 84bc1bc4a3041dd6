import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_lm import UserError, inspect
from jaxrl_lm.data._records import KNOWN_KEYS, MAX_CHARACTERS

PAIR = {"prompt": "Café?\u2028", "chosen": " Sí 🙂", "rejected": " No\r\n"}
LINE = json.dumps(PAIR, ensure_ascii=False)
READ = {"prompt": PAIR["prompt"], "responses": [PAIR["chosen"], PAIR["rejected"]]}
ASK, MORE = ({"role": "user", "content": text} for text in ("Q", "More"))
YES, NO = ({"role": "assistant", "content": text} for text in ("Yes", "No"))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("data") / "rows.jsonl"


@given(
    texts=st.lists(st.tuples(st.text(), st.text()), min_size=1, max_size=3),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \t\r\n \r\n"]),
    spell=st.sampled_from([str, str.upper, str.title, " {} ".format]),
    escaped=st.booleans(),
    ends_in_newline=st.booleans(),
)
def test_a_file_reads_the_same_however_it_was_saved(path, texts, encoding, newline, spell, escaped, ends_in_newline):
    lines = [json.dumps({spell("prompt"): p, spell("completion"): c}, ensure_ascii=escaped) for p, c in texts]
    path.write_bytes((newline.join(lines) + newline * ends_in_newline).encode(encoding))
    assert inspect(path) == [{"prompt": p, "responses": [c]} for p, c in texts]


KEYS = st.sampled_from([*sorted(KNOWN_KEYS), "role", "content", "from", "value", "response", "solution"])
VALUES = st.recursive(
    st.sampled_from([None, 1, "", "a", ASK, YES, NO, [ASK, YES], [ASK, NO]]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES, max_size=4).map(lambda x: json.dumps(x).encode()) | st.binary(max_size=30))
def test_anything_is_read_or_refused_with_the_files_name(path, content):
    path.write_bytes(content)
    try:
        rows = inspect(path)
    except UserError as error:
        assert str(path) in str(error)
    else:
        assert all(isinstance(x, str | list) for row in rows for x in [row["prompt"], *row["responses"]])


@pytest.mark.parametrize(
    ("row", "prompt", "responses"),
    [
        ({"prompt": "Q"}, "Q", []),
        ({"text": "T"}, "", ["T"]),
        ({"prompt": "Q", "responses": ["a", "b", "c"]}, "Q", ["a", "b", "c"]),
        ({"prompt": [ASK], "chosen": [YES], "rejected": [NO]}, [ASK], [[YES], [NO]]),
        ({"prompt": [ASK], "chosen": "Yes", "rejected": "No"}, [ASK], ["Yes", "No"]),
        ({"prompt": "Q", "chosen": YES, "rejected": NO}, [ASK], [[YES], [NO]]),
        ({"chosen": [ASK, NO, MORE, YES], "rejected": [ASK, NO, MORE, NO]}, [ASK, NO, MORE], [[YES], [NO]]),
        ({"chosen": [ASK, YES, MORE, NO], "rejected": [ASK, NO]}, [ASK], [[YES, MORE, NO], [NO]]),
        ({"prompt": "Q", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES]}, [ASK], [[YES], [NO]]),
        ({"prompt": [ASK], "chosen": [ASK, YES], "rejected": [ASK, NO]}, [ASK], [[YES], [NO]]),
        ({"messages": [{"Role": "User", "CONTENT": "Q"}, YES, MORE, NO]}, [ASK], [[YES, MORE, NO]]),
    ],
)
def test_layouts(row, prompt, responses):
    assert inspect([row | {"score": 3}]) == [{"prompt": prompt, "responses": responses, "score": 3}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a", "chosen": "b"', "not valid JSON"),
        (b"[", "a JSON array begins here"),
        (b'{"prompt": [{"role": "usr", "content": ""}], "chosen": "b", "rejected": "c"}', "has the role 'usr'"),
        (b'["a"]', "one JSON object, not a list"),
        (b'{"prompt": "a", "choosen": "b", "rejected": "c"}', "'chosen' is missing or null. The row has .*'choosen'"),
        (b'{"prompt": "a", "chosen": "b", "rejected": null}', "'rejected' is missing or null"),
        (b'{"prompt": "a", "chosen": 7, "rejected": "c"}', "'chosen' must be a string or a list of messages, not 7"),
        (b'{"chosen": "b", "rejected": "c"}', "'prompt' is missing"),
        (b'{"prompt": "a"}', "layout of prompts"),
        (b'{"ask": "a"}', "no layout has the keys 'ask'"),
        (b'{"prompt": "a", "Prompt": "z", "chosen": "b", "rejected": "c"}', "appears twice"),
        (b'{"prompt": "a", "prompt": "z", "chosen": "b", "rejected": "c"}', "appears twice"),
        (b'{"prompt": [{"role": "user"}], "chosen": "b", "rejected": "c"}', "message 1 of 'prompt' needs .* content"),
        (json.dumps({"chosen": [ASK, YES], "rejected": [MORE, NO]}).encode(), "the same for all responses"),
        (json.dumps({"prompt": "Z", "chosen": [ASK, YES], "rejected": [ASK, NO]}).encode(), "not part of them"),
        (b'{"prompt": "caf\xe9", "chosen": "b", "rejected": "c"}', "not valid UTF-8"),
        (rb'{"prompt": "\ud83d", "chosen": "b", "rejected": "c"}', "surrogate"),
        pytest.param(b'{"prompt": ' + b"[" * 40 + b"]" * 40 + b"}", "nests deeper", id="deep"),
        pytest.param(b"[" * 100_000, "nests deeper", id="very deep"),
        pytest.param(b"x" * (MAX_CHARACTERS + 1), "longer than the limit", id="long"),
    ],
)
def test_a_bad_row_is_refused_quickly_with_file_line_and_cause(path, line, cause):
    path.write_bytes(f"{LINE}\n\n".encode() + line + f"\n{LINE}\n".encode())
    start = time.process_time()
    with pytest.raises(UserError, match=f"rows.jsonl, line 3: .*{cause}"):
        inspect(path)
    assert time.process_time() - start < 2


def test_files_that_are_not_json_lines(path):
    for content, cause in ((b"\n", "has no rows"), (b"PK\x03\x04", "is a zip file")):
        path.write_bytes(content)
        with pytest.raises(UserError, match=cause):
            inspect(path)
    with pytest.raises(UserError, match="does not exist"):
        inspect(path.with_name("absent.jsonl"))


def test_identical_pairs_are_dropped_and_counted(capsys):
    assert inspect([PAIR, PAIR | {"rejected": PAIR["chosen"]}]) == [READ]
    report = capsys.readouterr().err
    assert "preference pairs; 2 rows read, 1 kept, 1 dropped" in report and "identical (row 2)" in report
