"""What a model that is known only by its shapes has in place of a tokenizer."""

import types

from jaxrl_lm.models._tokenizer import Tokenizer


class PlaceholderTokenizer(Tokenizer):
    """It suits every model, has one stop token, and can neither encode nor decode."""

    def __init__(self) -> None:
        self._hf = types.SimpleNamespace(pad_token=None, eos_token=None, eos_token_id=None)
        self.bos_id, self.eos_id, self.stop_ids, self.size = None, None, (0,), 0
        self.end_of_turn_id = None

    def has_same_ids(self, other: Tokenizer) -> bool:
        return True
