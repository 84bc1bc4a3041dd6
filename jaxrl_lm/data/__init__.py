"""From files to rows, and from rows to token ids. Internal: the public entry is `jaxrl_lm.inspect`."""

from jaxrl_lm.data._chat_prompts import settle_chat
from jaxrl_lm.data._dialects import QUESTIONS, TRANSCRIPTS
from jaxrl_lm.data._examples import (
    Encoder,
    Example,
    Tokenize,
    check_last_turn,
    cut_episode,
    cut_prompt,
    encode,
    prompt_room,
    prompt_to_sample,
)
from jaxrl_lm.data._files import find_files
from jaxrl_lm.data._keys import TEMPLATE_FIELDS, how_to_set_aside, spelling
from jaxrl_lm.data._messages import as_text, show, template_kwargs, tokenizer_for
from jaxrl_lm.data._mismatched import other_responses
from jaxrl_lm.data._order import Order, digest, fingerprint, hold_out
from jaxrl_lm.data._rows import Data, read_table
from jaxrl_lm.data._scores import as_number, is_finite
from jaxrl_lm.data._store import select
from jaxrl_lm.data._stream import Stream
from jaxrl_lm.data._table import Row, Table
from jaxrl_lm.data._targets import add_targets, is_template
from jaxrl_lm.data._turns import SEPARATOR, STEPS, encode_steps, turn_ends
