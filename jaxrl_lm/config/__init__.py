"""The config: its keys, their checks, and the functions that it names."""

from jaxrl_lm.config._functions import code_fingerprint, function_name, load_function
from jaxrl_lm.config._keys import KEYS, METHOD_SECTIONS, Purpose, find_key, may_change, split_stream, stream_prefix
from jaxrl_lm.config._keys_data import template_variables
from jaxrl_lm.config._keys_reward import MODEL_OPTIONS, check, section_name, sections, sources
from jaxrl_lm.config._kinds import (
    COUNT,
    DATA,
    FLAG,
    FUNCTION,
    IDS,
    LENGTH,
    MODEL,
    NAME,
    NATURAL,
    NOT_NEGATIVE,
    POSITIVE,
    WEIGHT,
    Kind,
    is_number,
)
from jaxrl_lm.config._resolve import (
    LINK,
    REQUIRED,
    DefaultRate,
    SameAs,
    column_names,
    flatten,
    is_same_function,
    make_config,
    parse_value,
    resolve,
)
from jaxrl_lm.config._source_files import source_digests
