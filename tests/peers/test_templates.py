"""The families' published chat templates, of which TRL ships copies, against transformers' rendering of them."""

import importlib.util
import json
from pathlib import Path

import pytest
import tokenizers

from jaxrl_lm.envs import Renderer, ResetResult
from jaxrl_lm.models import Tokenizer, load_hf_tokenizer
from jaxrl_lm.runtime import encode_trajectory
from tests import tiny
from tests.envs.test_transcript import check_game
from tests.models.test_chat import SYSTEM, chat

if not (_trl := importlib.util.find_spec("trl")):
    pytest.skip("TRL is not installed", allow_module_level=True)
pytestmark = pytest.mark.slow

# For each template the model type, and the token that ends a reply.
TEMPLATES = {
    "llama3_1": ("llama", "<|eot_id|>"),
    "llama3_2": ("llama", "<|eot_id|>"),
    "mistral": ("mistral", "<|end|>"),
    "mistral_v2": ("mistral", "<|end|>"),
    "qwen2_5": ("qwen2", "<|im_end|>"),
    "qwen3": ("qwen3", "<|im_end|>"),
    "qwen3_thinking_2507": ("qwen3", "<|im_end|>"),
    "gemma": ("gemma2", "<end_of_turn>"),
    "gemma3": ("gemma3_text", "<end_of_turn>"),
}
THOUGHT = "<think>\nhm\n</think>\n\n"


def write(folder, name):
    family, closer = TEMPLATES[name]
    tiny.write_tokenizer(folder, adds_bos=True, template=None)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens([closer])
    backend.save(str(folder / "tokenizer.json"))
    listed = {"eos_token_id": [tiny.EOS, backend.token_to_id(closer)]} if family == "llama" else {}
    (folder / "config.json").write_text(json.dumps({"model_type": family} | listed))
    template = (Path(_trl.origin).with_name("chat_templates") / f"{name}.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template)
    return Tokenizer(folder), load_hf_tokenizer(folder)


@pytest.mark.parametrize("system", [[], [SYSTEM]])
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_reply_follows_the_prompt_that_transformers_would_sample_it_from(tmp_path, name, system):
    (ours, theirs), thought = write(tmp_path, name), THOUGHT if "qwen3" in name else ""
    turns = chat("One?", f"{thought}Yes.", "Two?", f"{thought}No.")
    prompt = ours.encode_prompt([*system, turns[0]])
    assert prompt.count(tiny.BOS) == ("qwen" not in name)
    paths = encode_trajectory(ours, [*system, turns[0]], turns[1:]).paths(prompt)
    found = [(ids[:i], ids[i : end + 1]) for ids, places in paths for i, end in runs(places)]
    if system and name == "gemma":
        system, turns[0] = [], chat("Be brief.\n\nOne?")[0]
    for (context, reply), i in zip(found, (1, 3), strict=True):
        expected = theirs.apply_chat_template([*system, *turns[:i]], add_generation_prompt=True)["input_ids"]
        assert list(context) == expected
        assert theirs.decode(context + reply).endswith(turns[i]["content"] + TEMPLATES[name][1])
        assert [x in ours.stop_ids for x in reply] == [False] * (len(reply) - 1) + [True]


def runs(places):
    return zip((i for i in places if i - 1 not in places), (i for i in places if i + 1 not in places), strict=True)


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_environment_with_tools_and_a_second_turn(tmp_path, name):
    ours, theirs = write(tmp_path, name)
    tools = [{"type": "function", "function": {"name": "add_up", "description": "Adds.", "parameters": {}}}]
    writer, closer = (
        Renderer(ours, ResetResult("One?", tools), chat=True),
        theirs.convert_tokens_to_ids(TEMPLATES[name][1]),
    )
    assert "add_up" in theirs.decode(writer.opening())
    result = writer.reply([{"role": "tool", "content": "1234"}], [], closer)
    assert "1234" in theirs.decode(result) and result[0] != closer and tiny.BOS not in result

    writer = Renderer(ours, ResetResult("One?", None), chat=True)
    played = [*writer.opening(), *ours.encode_response(chat("One?"), "Yes.")[0], *writer.reply("Two?", [], closer)]
    if "qwen3" not in name:  # Its empty reasoning stays as it was sampled.
        assert played == theirs.apply_chat_template(chat("One?", "Yes.", "Two?"), add_generation_prompt=True).input_ids


def test_a_variable_switches_the_thinking_of_qwen3_off(tmp_path):
    ours, theirs = write(tmp_path, "qwen3")
    ours = ours.with_template_defaults({"enable_thinking": False})
    assert theirs.decode(ours.encode_prompt(chat("One?"))).endswith("assistant\n<think>\n\n</think>\n\n")
    assert theirs.decode(ours.encode_response(chat("One?"), "Yes.")[0]) == "Yes.<|im_end|>"


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_game_renders_few_turns_and_gets_the_same_ids(tmp_path, monkeypatch, name):
    assert check_game(write(tmp_path, name)[0], monkeypatch) <= 30
