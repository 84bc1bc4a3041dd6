"""Loads a folder's tokenizer through transformers: a tokenizer.json, a vocabulary or a raw sentencepiece model."""

import json
import logging
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers

from jaxrl_lm.errors import UserError, summarize
from jaxrl_lm.models._hub import read_json
from jaxrl_lm.models._tokenizer_specs import keeping_leading_space

_NATIVE = ("tokenizer.json", "vocab.json", "vocab.txt")
_SENTENCEPIECE = ("tokenizer.model", "spiece.model")
_PROBE = "The quick, brown fox  jumps over 13 dogs.\nThen it naps (déjà vu)."


def import_transformers() -> Any:
    logging.getLogger("transformers").addFilter(_not_about_torch)
    import transformers  # Slow to import, so not before it is needed.

    return transformers


def _not_about_torch(record: logging.LogRecord) -> bool:
    return "PyTorch was not found" not in record.getMessage()


def load_hf_tokenizer(folder: Path) -> Any:
    """The transformers tokenizer of `folder`. Code that came with the model is never run."""
    native, raw = _first(folder, _NATIVE), _first(folder, _SENTENCEPIECE)
    if not (native or raw):
        raise UserError(f"{folder} has no tokenizer.json or tokenizer.model. Save the model's tokenizer into it.")
    config = read_json(path) if (path := folder / "tokenizer_config.json").is_file() else {}
    try:
        if raw and not native:
            return _from_sentencepiece(raw, config)
        # For some model types AutoTokenizer overrules the class that `write_native` has named.
        kind = "TokenizersBackend" if raw and config.get("tokenizer_class") == "TokenizersBackend" else "AutoTokenizer"
        return getattr(import_transformers(), kind).from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The Rust library raises bare exceptions.
        raise UserError(f"The tokenizer in {folder} cannot be loaded: {summarize(error)}") from error


def write_native(folder: Path) -> None:
    """Gives a raw sentencepiece model a tokenizer.json, so that every reader of `folder` gets the ids that we get."""
    if _first(folder, _SENTENCEPIECE) and not _first(folder, _NATIVE):
        load_hf_tokenizer(folder).save_pretrained(folder)


def _first(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _from_sentencepiece(path: Path, config: dict[str, Any]) -> Any:
    """Follows the model's own settings. A class such as LlamaTokenizer would put its family's in their place."""
    try:
        original = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path.name} is not a sentencepiece model. Add the model's tokenizer.json") from error
    defaults = {"legacy": False, "add_bos_token": original.bos_id() >= 0}
    options = {key: x for key, x in defaults.items() if config.get(key) is None}
    loaded = import_transformers().TokenizersBackend.from_pretrained(path.parent, vocab_file=str(path), **options)
    spec = keeping_leading_space(json.loads(loaded.backend_tokenizer.to_str()))
    loaded.backend_tokenizer.normalizer = tokenizers.Tokenizer.from_str(json.dumps(spec)).normalizer
    if loaded.encode(_PROBE, add_special_tokens=False) != original.encode(_PROBE):
        raise ValueError(f"{path.name} is not a plain unigram or BPE model. Add the model's tokenizer.json")
    return loaded
