"""The fixed sizes of sampling: pages, attention blocks, prefill calls and slots."""

import math
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.models import Decoder
from jaxrl_lm.runtime import on_cpu


class Sizes(NamedTuple):
    page: int  # Tokens in a page. A tick decodes one page for each slot.
    block: int  # Pages of a row that attention reads at once.
    group: int  # Rows that attention reads at once, as far as the longest of them is filled.
    prefill: int  # Pages that one row shard prefills at once.
    slots: int  # The most slots by default: for each row shard on a CPU, and otherwise for each device.


# A CPU is busy with a hundred tokens, and an accelerator needs a thousand.
CPU_SIZES = Sizes(page=16, block=4, group=4, prefill=8, slots=32)
ACCELERATOR_SIZES = Sizes(page=32, block=16, group=32, prefill=32, slots=256)


def sizes_for(mesh: Mesh) -> Sizes:
    return CPU_SIZES if on_cpu(mesh) else ACCELERATOR_SIZES


def page_shape(decoder: Decoder, mesh: Mesh) -> tuple[int, int, int, int]:
    """`[layers, heads, tokens, head_dim]` of a page's keys. Heads are copied until they divide among devices."""
    config = decoder.config
    return config.num_layers, math.lcm(config.num_kv_heads, decoder.head_shards), sizes_for(mesh).page, config.head_dim


def page_bytes(decoder: Decoder, mesh: Mesh) -> int:
    """What the keys and values of a page take on one device."""
    return 2 * math.prod(page_shape(decoder, mesh)) * np.dtype(decoder.dtype).itemsize // decoder.head_shards


def layer_page_bytes(decoder: Decoder, mesh: Mesh) -> int:
    """What one layer's keys and values of a page take on one device."""
    return page_bytes(decoder, mesh) // decoder.config.num_layers


def window_pages(decoder: Decoder, mesh: Mesh) -> int:
    """How many of a sequence's last pages a layer with a window may see. One of them need not be full."""
    return pages_for(mesh, (decoder.config.window or 1) - 1) + 1


def window_layers(decoder: Decoder, mesh: Mesh, max_length: int) -> tuple[int, ...]:
    """The layers whose window is short enough for a sequence to leave pages behind."""
    return decoder.config.local_layers if window_pages(decoder, mesh) < pages_for(mesh, max_length) else ()


def pages_for(mesh: Mesh, tokens: int) -> int:
    return -(-tokens // sizes_for(mesh).page)
