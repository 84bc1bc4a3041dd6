"""Networks, tokenizers and Hugging Face folders. Internal: the public entry is `jaxrl_lm.load_model`."""

from jaxrl_lm.models._base import Base, base_name
from jaxrl_lm.models._config import DecoderConfig, read_decoder_config
from jaxrl_lm.models._decoder import Decoder, Params, cast_matrices, param_axes, unembedding, unstack
from jaxrl_lm.models._distilbert import ClassifierConfig, DistilBert, load_classifier_params, read_classifier_config
from jaxrl_lm.models._export import EXPORT_DTYPES, holds_base, save_adapter, save_merged
from jaxrl_lm.models._head_meanings import (
    FINISHED,
    LOG_ODDS,
    PREFIXES,
    PROMPTS,
    REWARDS,
    SHAPED,
    STATES,
    STEPS,
    Meaning,
    Meanings,
    as_json,
    meanings_from_json,
    read_meanings,
)
from jaxrl_lm.models._heads import HEADS, Q_HEADS, abstract_heads, action_values, load_heads, state_values, stored_heads
from jaxrl_lm.models._hub import DESCRIPTION_FILES, download_size, locate, read_json
from jaxrl_lm.models._layers import PRODUCT, TRANSPOSED, attention, soft_cap, transposed_product
from jaxrl_lm.models._lora import (
    Lora,
    adapter_in,
    add_adapter,
    additions_of,
    base_of,
    choose_lora,
    merge,
    new_factors,
    overlay,
    show_lora,
    trainable,
)
from jaxrl_lm.models._messages import (
    MESSAGE_KEYS,
    PART_KEYS,
    SYSTEM_ROLES,
    Messages,
    Text,
    Tools,
    conversation,
    from_json,
    is_prefill,
    is_trained,
    normal_form,
    without_marks,
)
from jaxrl_lm.models._no_tokenizer import NoTokenizer
from jaxrl_lm.models._overlay import ADAPTER_CONFIG
from jaxrl_lm.models._peft import load_factors, read_lora
from jaxrl_lm.models._precision import einsum, parse_dtype, standing_for
from jaxrl_lm.models._revisions import dataset_key, dataset_revision, pinned, pinned_commits, retrying
from jaxrl_lm.models._scored_text import (
    NoRoomError,
    before_follow_up,
    comparison_ids,
    conversation_ids,
    follow_up_ids,
    ids_within,
    message_text,
    padding,
    shared_length,
    text_ids,
    until_read,
)
from jaxrl_lm.models._scoring import PREFERENCE, PROCESS, REWARD, Scoring, read_outputs
from jaxrl_lm.models._shortening import without_early_turns
from jaxrl_lm.models._tensors import fingerprint_weights
from jaxrl_lm.models._tokenizer import Tokenizer
from jaxrl_lm.models._tokenizer_files import import_transformers, load_pretrained
from jaxrl_lm.models._tool_text import FORMAT, with_tool_instructions, without_tool_role
from jaxrl_lm.models._weights import check_is_usable, copy_description, load_body, load_params
