"""Reward functions that check text against the data's column `answer`. They follow TRL's convention."""

from jaxrl_lm.answers._final import final_answer
from jaxrl_lm.answers._labels import LabelError
from jaxrl_lm.answers._math import correct_math, expected_math
from jaxrl_lm.answers._numbers import correct_number, expected_number, final_number
from jaxrl_lm.answers._text import after_reasoning, last_turn, opens_reasoning
from jaxrl_lm.answers._tool_calls import read_target, toolrl

__all__ = ["correct_math", "correct_number", "final_answer", "final_number", "toolrl"]
