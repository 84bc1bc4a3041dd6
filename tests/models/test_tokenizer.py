import datetime
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_lm import UserError
from jaxrl_lm.models import Tokenizer, load_hf_tokenizer
from tests.tiny import BOS, EOS, START, TEMPLATE, write_tokenizer

ASK = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def tokenizer(llama):
    return Tokenizer(llama)


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize("completion", ["red", "7", " red"])
def test_no_token_straddles_the_boundary(tmp_path, metaspace, completion):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, metaspace=metaspace))
    reference = load_hf_tokenizer(tmp_path)
    assert len(reference.encode("Colour: red")) < len(reference.encode("Colour: ")) + 1, (
        "the vocabulary must merge here"
    )
    prompt, (response, turns) = tokenizer.encode_prompt("Colour: "), tokenizer.encode_response("Colour: ", completion)
    assert prompt == reference.encode("Colour: ")
    assert reference.decode(prompt + response) == f"Colour: {completion}<|end|>"
    assert tokenizer.decode(response, [EOS]) == completion
    assert turns == [0] * len(response)


@pytest.mark.parametrize(
    ("options", "prompt", "count"),
    [
        ({"adds_bos": True, "template": "<s>" + TEMPLATE}, ASK, 1),
        ({"adds_bos": True}, "Hi", 1),
        ({"adds_bos": True}, "<s>Hi", 1),
        ({"adds_bos": False}, "Hi", 0),
        ({"has_bos": False}, "Hi", 0),
    ],
)
def test_bos_is_neither_doubled_nor_missing(tmp_path, options, prompt, count):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, **options))
    ids = tokenizer.encode_prompt(prompt)
    assert ids.count(BOS) == count and (ids[0] == BOS) == bool(count)
    assert BOS not in tokenizer.encode_response(prompt, "yes")[0]


def test_text_ends_with_exactly_one_eos(tokenizer):
    assert tokenizer.encode_response("a", "b<|end|>") == tokenizer.encode_response("a", "b")
    assert tokenizer.encode_response("a", "")[0] == [EOS]
    assert tokenizer.encode_prompt("") == [BOS]


def test_a_conversation_has_the_templates_ids_and_only_replies_are_actions(llama, tokenizer):
    rest = [{"role": role, "content": text} for role, text in (("assistant", "A"), ("user", "?"), ("assistant", "BC"))]
    ids, turns = tokenizer.encode_response(ASK, rest)
    reference = load_hf_tokenizer(llama)
    # The template's newline after the last stop token is no action: a sampler would have stopped.
    assert tokenizer.encode_prompt(ASK) + ids == reference.apply_chat_template(ASK + rest)["input_ids"][:-1]
    by_turn = [reference.decode([x for x, t in zip(ids, turns, strict=True) if t == turn]) for turn in (0, 1)]
    assert by_turn == ["A<|end|>", "BC<|end|>"]


@given(
    st.lists(st.sampled_from(["<|end|>", "<|start|>", "<s>", "<", "{{ 7*7 }}", " red", "\n", "é", "🙂"])).map("".join)
)
def test_message_text_stays_text(tokenizer, text):
    prompt = [{"role": "user", "content": text}]
    ids, (response, _) = tokenizer.encode_prompt(prompt), tokenizer.encode_response(prompt, text)
    assert (ids.count(START), ids.count(EOS), ids.count(BOS), response.count(EOS)) == (2, 1, 0, 1)
    assert tokenizer.decode(ids, []) == f"user\n{text}\nassistant\n"
    assert "".join(tokenizer.pieces(response)) == text + "<|end|>"


def test_a_template_that_rewrites_history_is_refused(tmp_path):
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    tokenizer = Tokenizer(write_tokenizer(tmp_path, template=template))
    reply = {"role": "assistant", "content": "hm</think>A"}
    with pytest.raises(UserError, match="rewrites earlier text"):
        tokenizer.encode_response(ASK, [reply, *ASK, reply])


def test_the_template_gets_the_fixed_date(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, template="{{ strftime_now('%Y') }}" + TEMPLATE))
    tokenizer.date = datetime.date(1999, 1, 1)
    assert tokenizer.decode(tokenizer.encode_prompt(ASK), []).startswith("1999user")


def test_messages_need_a_template(tmp_path):
    with pytest.raises(UserError, match="no chat template"):
        Tokenizer(write_tokenizer(tmp_path, template=None)).encode_prompt(ASK)


def test_stop_ids_come_from_every_config(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 7]}))
    assert Tokenizer(write_tokenizer(tmp_path)).stop_ids == (EOS, 7, 9)


def test_code_that_came_with_a_model_is_not_run(tmp_path):
    write_tokenizer(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": ["custom.Custom", "custom.Custom"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert Tokenizer(tmp_path).encode_prompt("a")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("text", ["red a", "<s>red a"])
def test_plain_text_has_the_ids_of_the_whole_text(tmp_path, text):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, adds_bos=True, metaspace=True))
    expected = load_hf_tokenizer(tmp_path).encode(text, add_special_tokens=not text.startswith("<s>"))
    assert tokenizer.encode_prompt("") + tokenizer.encode_response("", text)[0] == [*expected, EOS]
