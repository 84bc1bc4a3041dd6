"""Wordle by the rules of LMRL-Gym (Abdulhai et al., 2023, arXiv:2311.18232)."""

import functools
import os
import random
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl_lm.envs._words import WORDS
from jaxrl_lm.errors import UserError, summarize

_GUESSES = 6


def marks(guess: str, secret: str) -> str:
    """`g` for a letter in its place, `y` for one that is anywhere else in the secret, and `b` for the rest."""
    return " ".join("g" if x == y else "y" if x in secret else "b" for x, y in zip(guess, secret, strict=True))


class Wordle:
    """Find a five-letter word in six guesses, each written like `a b i d e`. Spaces and case do not matter.

    The right guess earns 0, and a wrong one -1. Repeated letters are not counted off as they are in the newspaper's
    game. A guess outside the word list uses a turn and gets an empty answer. The secret is `options["secret"]`, or else
    drawn by the seed.

    Args:
      words: a text file with one word on each line, in place of the built-in list.
      invalid_reward: what a guess outside the list earns.

    >>> game = Wordle()
    >>> _ = game.reset(seed=0, options={"secret": "abide"})
    >>> game.step("s p e e d")[:3]
    ('b b y y y', -1.0, False)
    """

    def __init__(self, *, words: str | os.PathLike[str] | None = None, invalid_reward: float = -1.0) -> None:
        if isinstance(invalid_reward, bool) or not isinstance(invalid_reward, int | float):
            raise UserError(f"Wordle's invalid_reward must be a number, not {invalid_reward!r}.")
        self._words, self._invalid_reward = WORDS if words is None else _read_words(words), float(invalid_reward)

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        secret = (options or {}).get("secret")
        if secret is not None and secret not in self._words:
            raise UserError(f"The secret {secret!r} is not in Wordle's word list. Add it, or give it in lower case.")
        self._secret, self._guesses = secret or random.Random(seed).choice(self._words), 0
        return "Guess the five-letter word.", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        guess, self._guesses = "".join(action.split()).lower(), self._guesses + 1
        valid, solved = guess in self._words, guess == self._secret
        reward = 0.0 if solved else -1.0 if valid else self._invalid_reward
        ended = solved or self._guesses >= _GUESSES
        return marks(guess, self._secret) if valid else "", reward, ended, False, {"solved": solved}


def _read_words(path: str | os.PathLike[str]) -> tuple[str, ...]:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"Wordle's words must name a text file with one word on each line, not {type(path).__name__}.")
    try:
        return _parse_words(os.fspath(path), Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise UserError(f"Wordle's word list {path} cannot be read as UTF-8 text ({summarize(error)}).") from error


@functools.lru_cache(1)  # Every episode makes its own game.
def _parse_words(name: str, text: str) -> tuple[str, ...]:
    words = {number: line.strip().lower() for number, line in enumerate(text.splitlines(), 1) if line.strip()}
    for number, word in words.items():
        if not re.fullmatch(r"[^\W\d_]{5}", word):
            raise UserError(
                f"{name}, line {number}: {word[:40]!r} is not a word of five letters. Give one on each line."
            )
    if not words:
        raise UserError(f"{name} holds no words. Give one word of five letters on each line.")
    return tuple(dict.fromkeys(words.values()))
