"""The settings of the decoder, as read from a Hugging Face folder."""

import dataclasses
import re
from pathlib import Path

from jaxrl_lm.errors import UserError
from jaxrl_lm.models._families import FAMILIES, Json, require, text_part
from jaxrl_lm.models._hub import read_json
from jaxrl_lm.models._layers import ACTIVATIONS
from jaxrl_lm.models._rope import Rope, check_amounts
from jaxrl_lm.models._scoring import Scoring, read_scoring

_SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
_SIZES += ["max_position_embeddings", "n_embd", "n_layer", "n_head", "n_positions", "sliding_window_pattern"]
_DERIVED_SIZES = ["num_key_value_heads", "head_dim", "n_inner"]  # Null means that they follow from the others.
_FLAGS = ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window")
_OTHER_HEAD = re.compile(r"For(?!CausalLM|ConditionalGeneration|SequenceClassification|TokenClassification)[A-Z]")


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """The architecture of a decoder. Dropout is absent on purpose: it would make the policy differ from itself."""

    family: str
    vocab_size: int
    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    activation: str
    norm_eps: float
    tied_embeddings: bool
    gated_mlp: bool = True
    rms_norm: bool = True
    norm_offset: bool = False  # Whether a norm multiplies by 1 plus its weight.
    sandwich_norm: bool = False  # Whether the outputs of attention and the MLP are normalised too.
    qk_norm: bool = False
    attention_bias: bool = False  # Of queries, keys and values.
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    query_scale: float | None = None  # None stands for head_dim ** -0.5.
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    rope: Rope | None = None  # None stands for learned positions.
    local_layers: tuple[int, ...] = ()
    window: int | None = None  # How many tokens a local layer sees, counting the current one.
    local_rope: Rope | None = None  # None if local layers use `rope` too.
    scoring: Scoring | None = None  # None for an ordinary language model.

    @property
    def classifier(self) -> Scoring | None:
        return self.scoring if self.scoring and self.scoring.is_classifier else None

    def scoring_as(self, scoring: Scoring | None) -> "DecoderConfig":
        """The same body for another task. A classifier has no use for an unembedding of its own."""
        tied = self.tied_embeddings or bool(scoring and scoring.is_classifier)
        return dataclasses.replace(self, scoring=scoring, tied_embeddings=tied)


def read_decoder_config(folder: Path) -> DecoderConfig:
    """Reads `folder`'s config.json. Whatever the decoder cannot reproduce is refused by name."""
    path = folder / "config.json"
    try:
        hf = text_part(read_json(path))
        if (name := hf.get("model_type")) not in FAMILIES:
            raise ValueError(f"the model type {name!r} is not supported. Use one of: {', '.join(FAMILIES)}, gemma3")
        _check_shared_settings(hf)
        hf = {"tie_word_embeddings": False, **FAMILIES[name].defaults, **hf}
        settings = FAMILIES[name].read(hf) | {"tied_embeddings": hf["tie_word_embeddings"]}
        config = DecoderConfig(name, hf["vocab_size"], scoring=read_scoring(hf), **settings)
        if config.num_heads % config.num_kv_heads:
            raise ValueError(f"{config.num_heads} attention heads cannot share {config.num_kv_heads} key-value heads")
        check_activation(config.activation)
    except KeyError as error:
        raise UserError(f"{path}: the setting {error} is missing.") from error
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{path}: {error}.") from error
    return config.scoring_as(config.scoring)


def _check_shared_settings(hf: Json) -> None:
    require(hf, quantization_config=None, is_causal=True, per_layer_config={})
    for name in filter(_OTHER_HEAD.search, hf.get("architectures") or ()):
        raise ValueError(f"{name} is not supported. Use a causal language model, or a sequence or token classifier")
    for key, x in hf.items():
        if (key in _SIZES or (key in _DERIVED_SIZES and x is not None)) and not (type(x) is int and x > 0):
            raise ValueError(f"{key} must be a whole number above 0, not {x!r}")
        if key in _FLAGS and x not in (None, True, False):
            raise ValueError(f"{key} must be true or false, not {x!r}")
    check_amounts(hf, "rms_norm_eps", "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping")


def check_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported. Use one of: {', '.join(ACTIVATIONS)}")
