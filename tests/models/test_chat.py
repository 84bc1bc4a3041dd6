"""The habits of the families' chat templates, in small templates of our own. tests/peers has the published ones."""

import json

import pytest
import tokenizers
from numpy.testing import assert_allclose

import jaxrl_lm
from jaxrl_lm.data import encode, read_table
from jaxrl_lm.models import Tokenizer
from tests import tiny
from tests.helpers import single_device

SYSTEM = {"role": "system", "content": "Be brief."}
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + tiny.TEMPLATE
FORGETFUL = tiny.TEMPLATE.replace(
    "{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
)
MOVING_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}["
    "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def tokenizer_with(folder, template):
    return Tokenizer(tiny.write_tokenizer(folder, template=template))


def test_a_system_message_that_the_template_refuses_opens_the_users(tmp_path):
    tokenizer = tokenizer_with(tmp_path, NO_SYSTEM)
    assert tokenizer.decode(tokenizer.encode_prompt([SYSTEM, *chat("Hi")]), []) == "user\nBe brief.\n\nHi\nassistant\n"
    assert tokenizer.decode(tokenizer.encode_response([SYSTEM, *chat("Hi")], "Yes")[0], [tiny.EOS]) == "Yes"


def test_a_system_message_that_moves_to_the_last_question(tmp_path):
    tokenizer = tokenizer_with(tmp_path, MOVING_SYSTEM)
    [example] = encode(
        read_table([{"prompt": [SYSTEM, *chat("a")], "completion": chat("a", "x", "b", "y")[1:]}]), tokenizer, 99
    )
    paths = ["".join(tokenizer.pieces(ids)) for ids, _ in example.group.trajectories[0].paths(example.group.prompt)]
    assert paths == ["[Be brief. a]x<|end|>", "[a]x<|end|>[Be brief. b]y<|end|>"]


def test_each_turn_is_scored_without_the_reasoning_that_the_template_has_dropped(tmp_path):
    folder = tiny.write_tokenizer(tiny.write_model(tmp_path, "gemma2"), template=FORGETFUL)
    model, turns = jaxrl_lm.load_model(folder, mesh=single_device()), chat("a", "hm</think>x", "b", "so</think>y")
    expected = []
    for earlier, reply in ((chat("a"), "hm</think>x"), (chat("a", "x", "b"), "so</think>y")):
        ids = model.tokenizer.encode_prompt(earlier), model.tokenizer.encode_response("...", reply)[0]
        expected += list(tiny.logp(tiny.read_weights(folder), *ids))
    [scored] = jaxrl_lm.score([{"prompt": turns[:1], "completion": turns[1:]}], model)
    assert_allclose(scored["logp"], expected, atol=1e-5)
    assert_allclose(
        model.readouts(model.params, model.pack([turns[:1]], [[turns[1:]]]))["logp"][0, 0], expected, atol=1e-5
    )


@pytest.mark.parametrize("limit", range(62, 150, 7))
def test_max_length_bounds_such_a_conversation_and_each_of_its_contexts(tmp_path, limit):
    turns = chat("a" * 30, "hm</think>x", "b", "so</think>y", "c", "z")
    table = read_table([{"prompt": turns[:1], "completion": turns[1:]}])
    [example] = encode(table, tokenizer_with(tmp_path, FORGETFUL), limit)
    prompt, [episode] = example.group.prompt, example.group.trajectories
    assert max(len(prompt) + len(episode.tokens), *(len(ids) for ids, _ in episode.paths(prompt))) <= limit
    assert episode.terminated == (len(episode.actions) == 26) and (episode.terminated or example.truncated)


def test_the_reasoning_of_the_response_itself_is_kept_where_the_template_would_lose_it(tmp_path):
    tokenizer = tokenizer_with(tmp_path, FORGETFUL.replace("loop.last", "false"))
    assert "".join(tokenizer.pieces(tokenizer.encode_response(chat("a"), "hm</think>x")[0])) == "hm</think>x<|end|>"


@pytest.mark.parametrize("family", ["gemma2", "llama", "gpt2"])
def test_the_token_that_ends_a_reply_stops_it_even_if_no_config_lists_it(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    tokenizer = tokenizer_with(tmp_path, tiny.TEMPLATE.replace("<|end|>", "<pad>"))
    assert (tokenizer.stop_ids, tokenizer.end_of_turn_id) == ((tiny.PAD, tiny.EOS), tiny.PAD)
    assert "".join(tokenizer.pieces(tokenizer.encode_response(chat("a"), "x")[0])) == "x<pad>"


def test_a_reply_that_the_template_closes_with_plain_text_ends_with_eos(tmp_path):
    tokenizer = tokenizer_with(tmp_path, tiny.TEMPLATE.replace("<|end|>", "\n"))
    assert "".join(tokenizer.pieces(tokenizer.encode_response(chat("a"), "x")[0])) == "x\n\n<|end|>"


def test_the_image_token_of_gemma3_needs_no_row_in_the_embedding(tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(tiny.write_tokenizer(tmp_path) / "tokenizer.json"))
    size = backend.get_vocab_size()
    backend.add_special_tokens(["<image_soft_token>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.size == size
    assert tokenizer.decode(tokenizer.encode_prompt("<image_soft_token>"), []) == "<image_soft_token>"
