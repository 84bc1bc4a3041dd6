"""Networks, tokenizers and Hugging Face folders. This is internal: users call `jaxrl_lm.load_model`.

- Networks: `_decoder` is the one transformer, built from `_layers`, and `_families` maps each `model_type` to its
  settings. `_heads` has value and Q heads and classifiers, and `_lora` has adapters.
- Files: `_hub` finds a model's folder, `_weights` loads it, and `_export` writes one.
- Text: `_messages` normalises conversations, `_chat` renders them, and `_tokenizer` encodes them.

Names are imported on first use, so that `jaxrl-lm inspect` does not load JAX.
"""

from etils import epy

with epy.lazy_api_imports(globals()):
    from jaxrl_lm.models._decoder import (
        Decoder,
        DecoderConfig,
        Scoring,
        cast_matrices,
        param_axes,
        unembedding,
        unstack,
    )
    from jaxrl_lm.models._export import EXPORT_DTYPES, matches_base, save_adapter, save_merged
    from jaxrl_lm.models._families import read_decoder_config
    from jaxrl_lm.models._heads import (
        HEADS,
        Q_HEADS,
        DistilBert,
        HeadInfo,
        HeadInfos,
        abstract_heads,
        action_values,
        check_classifier_use,
        head_info_from_json,
        head_info_to_json,
        load_heads,
        load_params,
        read_classifier_head,
        read_head_info,
        state_values,
        stored_heads,
    )
    from jaxrl_lm.models._hub import (
        ADAPTER_CONFIG,
        CONFIG_AND_TOKENIZER_FILES,
        BaseModel,
        base_model_name,
        copy_config_and_tokenizer,
        dataset_key,
        dataset_revision,
        download_size,
        locate_model,
        pin_revisions,
        pinned_commits,
        read_json,
        retry_hub_request,
    )
    from jaxrl_lm.models._layers import (
        CUSTOM_MATMULS,
        LORA_A,
        Params,
        attention,
        einsum,
        parse_dtype,
        soft_cap,
        straight_through,
    )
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
        load_lora_factors,
        merge_adapter,
        read_lora,
        trainable_params,
    )
    from jaxrl_lm.models._messages import (
        MESSAGE_KEYS,
        PART_KEYS,
        SYSTEM_ROLES,
        TOOL_CALL_FORMAT,
        Messages,
        Text,
        TooLongError,
        Tools,
        encode_within,
        is_prefill,
        is_trained,
        message_text,
        normalize_messages,
        parse_json_field,
        to_conversation,
        with_tool_instructions,
        without_early_turns,
        without_middle,
        without_tool_role,
        without_training_flags,
    )
    from jaxrl_lm.models._tokenizer import (
        PlaceholderTokenizer,
        Tokenizer,
        common_prefix_length,
        import_transformers,
        load_hf_tokenizer,
    )
    from jaxrl_lm.models._weights import fingerprint_weights, load_backbone
