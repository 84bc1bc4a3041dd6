"""Sampling: a paged KV cache, one decode loop, and the engine that schedules requests on them."""

from jaxrl_lm.sampling._cache import CachedModel, prefill_prompts
from jaxrl_lm.sampling._critics import Guidance, describe_head, head_meanings, why_values_unusable
from jaxrl_lm.sampling._decoding import Decoding, Prefixes
from jaxrl_lm.sampling._draw import DrawSettings, check_allowed, fold_each
from jaxrl_lm.sampling._engine import Engine, share_memory
from jaxrl_lm.sampling._function import sample
from jaxrl_lm.sampling._kernel_trial import choose_paged_kernel, paged_kernel_error
from jaxrl_lm.sampling._layout import EngineLayout, choose_layout, default_memory
from jaxrl_lm.sampling._programs import EngineCalls
from jaxrl_lm.sampling._requests import Request, Sample
from jaxrl_lm.sampling._sizes import page_bytes, pages_for, sizes_for
from jaxrl_lm.sampling._walk import Continuations, cond, while_loop
from jaxrl_lm.sampling._weights import for_sampling

__all__ = [
    "CachedModel",
    "Continuations",
    "Decoding",
    "DrawSettings",
    "Engine",
    "EngineCalls",
    "EngineLayout",
    "Guidance",
    "Prefixes",
    "Request",
    "Sample",
    "check_allowed",
    "choose_layout",
    "choose_paged_kernel",
    "cond",
    "default_memory",
    "describe_head",
    "fold_each",
    "for_sampling",
    "head_meanings",
    "page_bytes",
    "paged_kernel_error",
    "pages_for",
    "prefill_prompts",
    "sample",
    "share_memory",
    "sizes_for",
    "while_loop",
    "why_values_unusable",
]
