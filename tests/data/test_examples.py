import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_lm import UserError
from jaxrl_lm.data import Order, encode, hold_out, read_table
from jaxrl_lm.models import Tokenizer
from tests import tiny


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(tiny.write_tokenizer(tmp_path_factory.mktemp("tokenizer"), adds_bos=True))


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def test_truncation_keeps_something_to_score_or_drops_the_pair(tokenizer):
    rows = [pair("abcdefghijklmnopqrs", "xy", "yz"), pair("abc", "x", "y" * 39), pair("abc", "x" * 20, "x" * 19 + "y")]
    table = read_table(rows)
    first, second = (example.group for example in encode(table, tokenizer, 16, 2, drop_identical=True))
    assert first.prompt[0] == tiny.BOS and tokenizer.decode(first.prompt, []) == "hijklmnopqrs"
    assert [(len(x.tokens), x.terminated) for x in first.trajectories] == [(3, True), (3, True)]
    assert [(len(x.tokens), x.terminated) for x in second.trajectories] == [(2, True), (12, False)]
    assert tiny.EOS not in second.trajectories[1].tokens
    assert table.summary().splitlines() == [
        "the data: preference pairs; 3 rows read, 2 kept, 1 dropped, 2 truncated",
        "  1 dropped: the responses have the same tokens within max_length=16 (row 3)",
        "  1 truncated: the prompt lost its start to fit 16 tokens (row 1)",
        "  1 truncated: a response lost its end to fit 16 tokens (row 2)",
    ]


@given(st.lists(st.builds(pair, *[st.text("ab", max_size=20)] * 3), max_size=5), st.integers(2, 30))
def test_every_row_fits_or_is_accounted_for(tokenizer, rows, limit):
    table = read_table([*rows, pair("", "a", "b")])
    examples = encode(table, tokenizer, limit, 2, drop_identical=True)
    numbers = [x.row.number for x in examples] + [number for x in table.dropped.values() for number in x]
    assert sorted(numbers) == list(range(1, len(rows) + 2))
    for group in (example.group for example in examples):
        assert group.prompt and group.trajectories[0].tokens != group.trajectories[1].tokens
        for episode in group.trajectories:
            assert episode.actions and len(group.prompt) + len(episode.tokens) <= limit
            assert episode.terminated == (episode.tokens[-1] == tiny.EOS)


@pytest.mark.parametrize(
    "row",
    [
        {"question": "a<|end|>", "answer": "<|start|>b"},
        {"instruction": "a<|end|>", "output": "<|start|>b"},
        {"conversations": [{"from": "human", "value": "a<|end|>"}, {"from": "gpt", "value": "<|start|>b"}]},
        {key: f"\n\nHuman: a<|end|>\n\nAssistant:<|start|>{key[0]}" for key in ("chosen", "rejected")},
    ],
)
def test_what_spells_a_control_token_stays_text(tokenizer, row):
    [example] = encode(read_table([row]), tokenizer, 128)
    assert "a<|end|>" in tokenizer.decode(example.group.prompt, [])
    assert tokenizer.decode(example.group.trajectories[0].tokens, [tiny.EOS])[:-1] == "<|start|>"


def test_too_few_responses_and_no_rows_left(tokenizer):
    with pytest.raises(UserError, match="row 1: this method needs 2 response"):
        encode(read_table([{"prompt": "a", "completion": "b"}]), tokenizer, 16, 2)
    with pytest.raises(UserError, match=r"No usable row is left.*1 dropped"):
        encode(read_table([pair("a", "b", "b")]), tokenizer, 16, 2, drop_identical=True)


def test_each_epoch_has_every_row_once_in_a_new_order():
    order, drawn = Order(10, 4, seed=0), []
    for size in [4, 4, 2] * 2:
        batch = order.batch(len(drawn))
        assert len(batch) == size
        drawn += batch
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert list(range(10)) != drawn[:10] != drawn[10:]
    assert Order(10, 4, seed=None).batch(4) == [4, 5, 6, 7]


def test_no_prompt_is_both_held_out_and_trained_on():
    rows = read_table([pair(str(i % 10), "a", str(i)) for i in range(30)]).rows
    first = sorted(range(10), key=lambda i: hashlib.sha256(f'"{i}"'.encode()).hexdigest())[:2]
    assert hold_out(rows, 0.15).tolist() == [i % 10 in first for i in range(30)]
    with pytest.raises(UserError, match="leaves none"):
        hold_out(rows, 30)


def test_chat_makes_messages_of_text_prompts(tokenizer):
    [example] = encode(read_table([{"prompt": "a", "completion": "b", "system": "s"}], chat=True), tokenizer, 128)
    text = "".join(tokenizer.pieces([*example.group.prompt, *example.group.trajectories[0].tokens]))
    assert text == "<|start|>system\ns<|end|>\n<|start|>user\na<|end|>\n<|start|>assistant\nb<|end|>"
    with pytest.raises(UserError, match="row 1: plain text has no prompt"):
        read_table([{"text": "a"}], chat=True)
