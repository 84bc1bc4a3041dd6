import csv
import decimal
import gzip
import io
import json
import os
import threading
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_lm import UserError, inspect
from jaxrl_lm.data import _sources, read_table
from jaxrl_lm.data._records import MAX_CHARACTERS

ASK, YES, NO = ({"role": r, "content": c} for r, c in (("user", 'Q, "é"\n?'), ("assistant", "Y"), ("assistant", "N")))
PAIRS = [{"prompt": [ASK], "chosen": [YES], "rejected": [NO], "weight": x, "id": f"00{x}"} for x in (1, 2.5)]
ENCODINGS = st.sampled_from([f"utf-{x}" for x in ("8", "8-sig", "16", "16-le", "16-be", "32", "32-le", "32-be")])
TEXTS = st.text(st.sampled_from("a1 ,;\t|\"'\n\\[{é🙂\u2028\x0c"), max_size=6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


def as_csv(rows, spell=str, **options):
    writer = csv.writer(out := io.StringIO(), **{"lineterminator": "\n", **options})
    writer.writerow(map(spell, rows[0]))
    writer.writerows([json.dumps(x) if isinstance(x, list) else x for x in row.values()] for row in rows)
    return out.getvalue()


def as_parquet(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows) if isinstance(rows, list) else rows, out := io.BytesIO(), **options)
    return out.getvalue()


WRITERS = {
    "jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "csv": lambda rows: as_csv(rows).encode(),
    "tsv": lambda rows: as_csv(rows, delimiter="\t").encode(),
    "parquet": as_parquet,
}


def save(folder, name, content):
    content = content.encode() if isinstance(content, str) else content
    (folder / name).write_bytes(gzip.compress(content, 1) if name.lower().endswith(".gz") else content)
    return folder / name


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_rows_by_any_name_and_from_a_pipe(tmp_path, kind):
    content, expected = WRITERS[kind](PAIRS), inspect(PAIRS)
    for name in (f"a.{kind}", f"a.{kind}.gz", f"B.{kind.upper()}.GZ", "bare", "bare.gz", "a[1]"):
        assert inspect(save(tmp_path, name, content)) == expected
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(content,), daemon=True).start()
    assert inspect(tmp_path / "pipe") == expected


@given(
    texts=st.lists(st.tuples(TEXTS.map("{}?".format), TEXTS, st.booleans()), min_size=1, max_size=3),
    encoding=ENCODINGS,
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    spell=st.sampled_from([str, str.upper, str.title, "{} ".format]),
    title=st.sampled_from(["", "\n", 'My "data, v2; final\n\n', "Text\n", "sep=;\n", "Export,,\n,,\n"]),
    end=st.sampled_from(["", "\n \n"]),
)
def test_csv_reads_the_same_however_it_was_saved(
    folder, texts, encoding, newline, delimiter, quoting, spell, title, end
):
    rows = [{"prompt": p, "completion": c, "label": label} for p, c, label in texts]
    text = title + as_csv(rows, spell, delimiter=delimiter, quoting=quoting) + end
    read = inspect(save(folder, "rows.csv", text.replace("\n", newline).encode(encoding)))
    assert json.dumps(read) == json.dumps([{"prompt": p, "responses": [c], "label": x} for p, c, x in texts])


@given(st.lists(TEXTS, min_size=1, max_size=30), ENCODINGS, st.sampled_from([None, 0, 2]), st.booleans())
def test_json_reads_the_same_wherever_its_buffer_ends(folder, texts, encoding, indent, is_array):
    rows = [{"text": text} for text in texts]
    text = json.dumps(rows, indent=indent) if is_array else "\n".join(json.dumps(row, indent=indent) for row in rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_sources, "_JSON_CHUNK", 3)
        assert inspect(save(folder, "rows.json", text.replace("\n", "\r\n").encode(encoding))) == inspect(rows)


@given(st.sampled_from(sorted(WRITERS)), st.booleans(), st.data())
def test_a_damaged_file_is_read_or_refused_with_its_name(folder, kind, zipped, data):
    content = gzip.compress(WRITERS[kind](PAIRS), mtime=0) if zipped else WRITERS[kind](PAIRS)
    at, cut = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 10_000]))
    path = save(folder, f"rows.{kind}", content[:at] + data.draw(st.binary(max_size=2)) + content[at + cut :])
    try:
        rows = inspect(path)
    except UserError as error:
        assert str(path) in str(error) and "\n" not in str(error)
    else:
        assert len(rows) == 2 or kind not in ("json", "parquet")


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("prompt,answer,n,id,ok\n1,007,1e2,007,TRUE\n", {"answer": "007", "n": 100.0, "id": "007", "ok": True}),
        ("prompt;score;n\n1;0,5;\n", {"score": 0.5, "n": None}),
        ('prompt, note, n,\n1, "a, b", -2,\n,,,\n', {"note": "a, b", "n": -2}),
        (",prompt,tags\n0,1,[1]\n", {"Unnamed: 0": 0, "tags": [1]}),
        ('prompt,note\n1,"a\r\nb"\n', {"note": "a\r\nb"}),
    ],
)
def test_csv_cells_get_their_types(tmp_path, text, columns):
    assert json.dumps(inspect(save(tmp_path, "a.csv", text))) == json.dumps(
        [{"prompt": "1", "responses": []} | columns]
    )


def test_what_csv_skips_or_cannot_convert_is_reported(tmp_path):
    summary = read_table(save(tmp_path, "a.csv", "Title\n\nprompt,weight\na,1\nb,n/a\nc,3\n")).summary()
    assert "1 line(s) above the header, which is line 3" in summary and "weight is read as text: line 5" in summary


TOP = 'prompt,completion,score\n"a\nb",c,1\n'
ROW = '{"text": "a"}'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", TOP + "a,b,c,1\n", "line 4: the row has 4 cell"),
        ("a.csv", TOP + "a,b\n", "line 4: the row has 2 cell"),
        ("a.csv", TOP + '"a,b,1\nc,d,1\n', "line 4: the quotes"),
        ("a.csv", TOP + '"a" b,c,1\n', "line 4: the quotes"),
        ("a.csv", TOP + "a,b,high\n", "line 4: the cell 'high' must be a number"),
        ("a.csv", TOP + TOP, "line 4: the header appears again"),
        ("a.csv", TOP + "\"[{'role': 'user', 'content': 'a'}]\",b,1\n", "line 4: .* must be JSON"),
        ("a.csv", (TOP + "café,b,1\n").encode("cp1252"), "line 4: .*not valid UTF-8"),
        ("a.csv", (TOP + "a,b,1").encode("utf-16")[:-1], "line 4: .*nor UTF-16"),
        ("a.csv", "prompt;completion;score\na;b;1,234\n", "line 2: the cell '1,234' must be a number"),
        ("a.csv", "prompt;completion;score\na;b;0,5\na;b;1.234\n", "line 3: the cell '1.234' has a point"),
        ("a.csv", "prompt,completion,\na,b,c\n", "line 2: column 3 holds 'c', but has no name"),
        ("a.csv", "prompt,prompt\na,b\n", "line 1: .*appears twice"),
        ("a.csv", "prompt,responses\na,b\n", "line 2: the cell 'b' must be JSON"),
        ("a.csv", "\nq,a\n1,2\n", "line 2: none of the first 20 lines is a header.*'q,a'.*--columns"),
        ("a.csv", "prompt,completion\n", "has no rows"),
        ("a.json", f"[{ROW},\n{ROW}", "line 2: the file ends before"),
        ("a.json", f"[{ROW}\n{ROW}]", "line 2: .*a comma or ]"),
        ("a.json", f"[{ROW},\n]", "line 2: this is not valid JSON"),
        ("a.json", f"[{ROW}]\n[{ROW}]", "line 2: more text follows"),
        ("a.json", f'[{ROW},\n{{\n"text": a}}]', "line 3: this is not valid JSON"),
        ("a.json", f'[{ROW},\n\n{{"text": 1}}]', r"line 3 \(row 2\): 'text' must be a string"),
        ("a.json", b'[{\n"text": "\xe9"}]', "line 2: .*not valid UTF-8"),
        ("a.json", "[]", "has no rows"),
        ("a.jsonl", gzip.compress(ROW.encode())[:-6], "gzip file that is damaged or cut off"),
        ("a.parquet", as_parquet(PAIRS)[:-9], "row 1: .*damaged or cut off"),
        ("a.parquet", as_parquet([{"text": "a"}, {"text": None}]), "row 2: no layout"),
        ("a.parquet", as_parquet(pa.table([["a"], ["b"]], names=["text", "text"])), "appears twice"),
        ("a.parquet", "version https://git-lfs", "Git LFS pointer"),
    ],
    ids=lambda x: "" if isinstance(x, bytes) else None,
)
def test_a_broken_file_gets_its_path_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}(, | |: ).*{message}"):
        inspect(save(tmp_path, name, content))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xe9 "), ("utf-16-le", b"\x3d\xd8 \0")])
@pytest.mark.parametrize(("name", "first", "row"), [("a.csv", "text", "a"), ("a.jsonl", "", ROW), ("a.json", "", ROW)])
def test_bytes_that_are_not_text_are_named_by_their_line_far_into_a_file(
    tmp_path, name, first, row, encoding, bad, newline
):
    content = (first + newline + (row + newline) * 5000).encode(encoding) + bad + (newline + row).encode(encoding)
    with pytest.raises(UserError, match=f"{name}, line 5002: the text is not valid UTF-8"):
        inspect(save(tmp_path, name, content))


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("cause", ["longer than the limit", "nests deeper"])
def test_limits_are_refused_quickly_in_every_format(tmp_path, kind, cause):
    extra = ["x" * (MAX_CHARACTERS + 1)] if "longer" in cause else json.loads("[" * 33 + "1" + "]" * 33)
    path = save(tmp_path, f"a.{kind}", WRITERS[kind]([{"prompt": "a", "extra": extra}]))
    start = time.process_time()
    with pytest.raises(UserError, match=rf"a.{kind}, (line|row) \d.*{cause}"):
        inspect(path)
    assert time.process_time() - start < 2


@pytest.mark.parametrize(("kind", "start"), [("jsonl", '{"text": "'), ("json", '[{"text": "'), ("csv", 'text\n"')])
def test_a_gigabyte_row_is_not_unpacked(tmp_path, kind, start):
    piece = gzip.compress((b"x" * 1023 + (b"\n" if kind == "csv" else b"x")) * 1024)
    path = save(tmp_path, f"a.{kind}", gzip.compress(start.encode()) + piece * 1024)
    begin = time.process_time()
    with pytest.raises(UserError, match="longer than the limit"):
        inspect(path)
    assert time.process_time() - begin < 2


def test_parquet_types(tmp_path):
    columns = {"prompt": [b"Q"], "completion": pa.array([json.dumps([YES])], pa.json_())}
    columns |= {"score": [decimal.Decimal("0.5")], "meta": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))}
    [row] = inspect(save(tmp_path, "a.parquet", as_parquet(pa.table(columns))))
    assert row == {"prompt": [{"role": "user", "content": "Q"}], "responses": [[YES]], "score": 0.5, "meta": {"a": 1}}
    assert type(row["score"]) is float


def test_a_glob_reads_files_in_order_and_reports_places_within_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": str(i), "chosen": "a", "rejected": "ab"[i % 2]} for i in range(6)]
    for i, kind in enumerate(("csv", "jsonl", "parquet")):
        save(tmp_path, f"part{i}.{kind}", WRITERS[kind](rows[2 * i : 2 * i + 2]))
    table = read_table("part*")
    assert [(row.number, row.prompt) for row in table.rows] == [(i + 2, str(i)) for i in range(6)]
    assert str(table.error(table.rows[3], "cause")) == "part1.jsonl, line 2: cause."
    table.drop_identical()
    assert "6 rows read, 3 kept, 3 dropped" in table.summary() and "part2.parquet: 2 rows" in table.summary()
    assert "(part0.csv, line 2; part1.jsonl, line 1; part2.parquet, row 1)" in table.summary()
    save(tmp_path, "part3.jsonl", "")
    for path, message in (("part*", "part3.jsonl has no rows"), ("*.json", "No data file matches"), (".", "a folder")):
        with pytest.raises(UserError, match=message):
            inspect(path)
