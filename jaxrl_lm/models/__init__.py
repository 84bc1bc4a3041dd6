"""Networks, tokenizers and Hugging Face folders. Internal: the public entry is `jaxrl_lm.load_model`."""

from jaxrl_lm.models._base import BaseModel, base_model_name
from jaxrl_lm.models._config import DecoderConfig, read_decoder_config
from jaxrl_lm.models._decoder import Decoder, Params, cast_matrices, param_axes, unembedding, unstack
from jaxrl_lm.models._distilbert import ClassifierConfig, DistilBert, load_classifier_params, read_classifier_config
from jaxrl_lm.models._export import EXPORT_DTYPES, matches_base, save_adapter, save_merged
from jaxrl_lm.models._head_meanings import (
    HeadInfo,
    HeadInfos,
    head_info_from_json,
    head_info_to_json,
    read_head_info,
)
from jaxrl_lm.models._heads import HEADS, Q_HEADS, abstract_heads, action_values, load_heads, state_values, stored_heads
from jaxrl_lm.models._hub import CONFIG_AND_TOKENIZER_FILES, download_size, locate_model, read_json
from jaxrl_lm.models._layers import PRODUCT, TRANSPOSED, attention, soft_cap, transposed_product
from jaxrl_lm.models._lora import (
    Lora,
    adapter_and_heads,
    add_adapter,
    base_params,
    choose_lora,
    combine_params,
    describe_lora,
    find_lora,
    init_lora_factors,
    merge_adapter,
    trainable_params,
)
from jaxrl_lm.models._messages import (
    MESSAGE_KEYS,
    PART_KEYS,
    SYSTEM_ROLES,
    Messages,
    Text,
    Tools,
    is_prefill,
    is_trained,
    normalize_messages,
    parse_json_field,
    to_conversation,
    without_training_flags,
)
from jaxrl_lm.models._no_tokenizer import PlaceholderTokenizer
from jaxrl_lm.models._overlay import ADAPTER_CONFIG
from jaxrl_lm.models._peft import load_lora_factors, read_lora
from jaxrl_lm.models._precision import einsum, parse_dtype, straight_through
from jaxrl_lm.models._revisions import dataset_key, dataset_revision, pin_revisions, pinned_commits, retry_hub_request
from jaxrl_lm.models._scored_text import (
    TooLongError,
    before_follow_up,
    common_prefix_length,
    conversation_ids,
    encode_comparison,
    encode_within,
    follow_up_ids,
    message_text,
    padding,
    strip_trailing_padding,
    text_ids,
)
from jaxrl_lm.models._scoring import Scoring, read_classifier_head
from jaxrl_lm.models._shortening import without_early_turns
from jaxrl_lm.models._tensors import fingerprint_weights
from jaxrl_lm.models._tokenizer import Tokenizer
from jaxrl_lm.models._tokenizer_files import import_transformers, load_hf_tokenizer
from jaxrl_lm.models._tool_text import TOOL_CALL_FORMAT, with_tool_instructions, without_tool_role
from jaxrl_lm.models._weights import check_classifier_use, copy_config_and_tokenizer, load_backbone, load_params
