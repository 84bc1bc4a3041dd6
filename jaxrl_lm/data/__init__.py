"""Reads data sets into rows, and tokenises rows into examples. Users reach it through `jaxrl_lm.inspect`.

`read_table` (`_reading`) takes each record from a file or a hub (`_sources`, `_csv`), converts other tools' keys to
the standard ones (`_schemas`), splits it into a prompt and responses (`_layouts`) and collects a `Table` (`_table`).
`encode` (`_examples`) tokenises and truncates the rows, and `_order` decides which of them each batch gets.
`_records` defines the keys, limits and value parsers that all these share.

Names are imported on first use, so that `jaxrl-lm inspect` does not load JAX.
"""

from etils import epy

with epy.lazy_api_imports(globals()):
    from jaxrl_lm.data._examples import (
        Example,
        RowEncoder,
        Tokenize,
        add_targets,
        check_last_turn,
        cut_episode,
        cut_prompt,
        encode,
        encode_steps,
        is_template,
        prompt_room,
        prompt_to_sample,
        turn_ends,
    )
    from jaxrl_lm.data._layouts import STEP_SEPARATOR, STEPS
    from jaxrl_lm.data._order import Order, StreamedExamples, digest, fingerprint, hold_out, other_responses
    from jaxrl_lm.data._reading import inspect, inspected_rows, read_table, resolve_chat
    from jaxrl_lm.data._records import (
        TEMPLATE_FIELDS,
        as_number,
        how_to_set_aside,
        is_finite,
        normalize_key,
        parse_text,
        short_repr,
        template_kwargs,
        tokenizer_for,
    )
    from jaxrl_lm.data._schemas import has_literal_text
    from jaxrl_lm.data._sources import Data, find_files
    from jaxrl_lm.data._table import DataRow, Table, select
