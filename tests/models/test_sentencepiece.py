"""Folders with a raw sentencepiece model and no tokenizer.json, against the sentencepiece library."""

import functools
import io
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxrl_lm
from jaxrl_lm import UserError
from jaxrl_lm.models import Tokenizer, import_transformers
from tests import tiny
from tests.helpers import ROOT, single_device, tiered

VERBATIM = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
VERBATIM |= {"byte_fallback": True, "split_digits": True, "vocab_size": 500}
STYLES = {
    "llama": VERBATIM,
    "gemma": VERBATIM | {"add_dummy_prefix": False, "user_defined_symbols": ["<turn>", "\n\n"]},
    "unigram": {"vocab_size": 200, "bos_id": -1, "required_chars": "<>/"},
    "words": {"model_type": "word", "vocab_size": 200},
}
KINDS = tiered(["llama", "gemma", "unigram", "t5"], quick=["llama", "gemma", "unigram"], slow=["t5"])
PARTS = ["the", " License", " ", "  ", "\n", "\n\n", "\t", "of", "2024", ",", "é", "ﬁ", "🙂", "你好", "<turn>"]


@functools.cache
def model_bytes(kind):
    if kind == "t5":
        return Path(huggingface_hub.hf_hub_download("google-t5/t5-small", "spiece.model")).read_bytes()
    written, lines = io.BytesIO(), iter([*(ROOT / "LICENSE").read_text().splitlines(), "<a> </a> 13 jumps"])
    options = {"minloglevel": 2, "num_threads": 1, "character_coverage": 1.0} | STYLES[kind]
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=written, **options)
    return written.getvalue()


def write(folder, kind, name="tokenizer.model", **config):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    (folder / name).write_bytes(model_bytes(kind))
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module", params=KINDS)
def both(request, tmp_path_factory):
    """The class that is named would read each of them as Llama's."""
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": "{% for m in messages %}{{ m.content }}"}
    config["chat_template"] += "{{ eos_token if m.role == 'assistant' else ':\n' }}{% endfor %}"
    folder = write(tmp_path_factory.mktemp("raw"), request.param, **config)
    return Tokenizer(folder), sentencepiece.SentencePieceProcessor(model_proto=model_bytes(request.param))


@given(st.lists(st.sampled_from(PARTS)).map("".join))
def test_the_ids_are_sentencepieces(both, text):
    tokenizer, original = both
    assert tokenizer.encode_prompt("A" + text) == original.encode("A" + text, add_bos=original.bos_id() >= 0)


@pytest.mark.parametrize(
    ("prompt", "response"), [("Use the", " Work or not"), ("Use the ", "Work"), ("Licen", "se it"), ("Use\n", "it")]
)
def test_no_space_is_lost_or_added_at_the_boundary(both, prompt, response):
    tokenizer, original = both
    ids, _ = tokenizer.encode_response(prompt, response)
    assert ids[-1] == original.eos_id()
    assert original.decode(tokenizer.encode_prompt(prompt) + ids) == original.decode(original.encode(prompt + response))
    assert tokenizer.decode(ids, tokenizer.stop_ids).strip() == response.strip()


@pytest.mark.parametrize("text", ["</s>", "a </s> b"])
def test_a_message_that_spells_a_control_token_stays_text(both, text):
    tokenizer, original = both
    ids, _ = tokenizer.encode_response([{"role": "user", "content": "Hi"}], text)
    assert ids.index(original.eos_id()) == len(ids) - 1
    assert "/s>" in original.decode(ids)


@pytest.mark.slow
def test_the_tokenizer_json_of_t5_keeps_the_spaces_of_a_response(tmp_path):
    shutil.copy(huggingface_hub.hf_hub_download("google-t5/t5-small", "tokenizer.json"), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer"}))
    tokenizer, original = Tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=model_bytes("t5"))
    ids = tokenizer.encode_prompt("The sky") + tokenizer.encode_response("The sky", " is  blue\ntoday ")[0]
    assert ids == original.encode("The sky is blue today", add_eos=True)


def test_the_config_may_switch_the_bos_off(tmp_path):
    tokenizer = Tokenizer(write(tmp_path, "llama", add_bos_token=False))
    assert tokenizer.bos_id not in tokenizer.encode_prompt("the")


def test_what_cannot_be_followed_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a plain unigram or BPE model"):
        Tokenizer(write(tmp_path, "words"))
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    with pytest.raises(UserError, match=r"tokenizer\.model is not a sentencepiece model"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(("kind", "name"), [("llama", "tokenizer.model"), ("unigram", "spiece.model")])
def test_an_export_gives_transformers_the_same_ids(tmp_path, kind, name):
    folder = tiny.write_model(tmp_path / "model", "llama", vocab_size=2 * tiny.VOCAB)
    weights = {k: x.repeat(2, 0) if len(x) == tiny.VOCAB else x for k, x in tiny.read_weights(folder).items()}
    tiny.write_weights(folder, weights)
    model, text = jaxrl_lm.load_model(write(folder, kind, name), mesh=single_device()), " Use  the Work"
    [scored] = jaxrl_lm.score([{"prompt": text, "completion": " now"}], model)
    assert_allclose(scored["logp"], tiny.logp(weights, scored["prompt_ids"], scored["token_ids"]), atol=1e-5)
    exported = jaxrl_lm.export(model, tmp_path / "out")
    theirs = import_transformers().AutoTokenizer.from_pretrained(exported)
    assert theirs.encode(text) == Tokenizer(exported).encode_prompt(text) == scored["prompt_ids"]
    assert str(tmp_path) not in (exported / "tokenizer_config.json").read_text()


@pytest.mark.verify
def test_so_does_an_adapter(tmp_path, settings_for):
    folder = tiny.write_model(tmp_path / "model", "llama", vocab_size=2 * tiny.VOCAB)
    weights = {k: x.repeat(2, 0) if len(x) == tiny.VOCAB else x for k, x in tiny.read_weights(folder).items()}
    tiny.write_weights(folder, weights)
    settings = settings_for(model__path=str(write(folder, "llama", "tokenizer.model")), steps=1, lora__rank=1)
    adapter, text = jaxrl_lm.train("sft", tmp_path / "run", settings).workdir / "adapter", " Use  the Work"
    assert import_transformers().AutoTokenizer.from_pretrained(adapter).encode(text) == Tokenizer(folder).encode_prompt(
        text
    )
