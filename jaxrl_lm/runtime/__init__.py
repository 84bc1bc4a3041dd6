"""Runs a model on devices: the mesh, tree packing, readouts and the sampler. `jaxrl_lm` exports what is public."""

from jaxrl_lm.runtime._attention import choose_kernel, kernel_error, kernel_for, kernel_name
from jaxrl_lm.runtime._attention_trial import KERNEL_TOLERANCE, AttentionSpec, forget_passes, run_trial
from jaxrl_lm.runtime._buckets import choose_buckets, longest_path
from jaxrl_lm.runtime._compilation_cache import CACHE_SECRET_VARIABLE, cached_in, secret_for, use_compilation_cache
from jaxrl_lm.runtime._compiler import compiler_options
from jaxrl_lm.runtime._episodes import Ids, Trajectory, TrajectoryGroup, concatenate_ids, trajectory_arrays
from jaxrl_lm.runtime._filling import Buckets, fill_microbatches
from jaxrl_lm.runtime._flops import attention_flops, layer_weights, output_weights
from jaxrl_lm.runtime._history import HistoryEncoder, encode_trajectory, restarted_prompt
from jaxrl_lm.runtime._memory import (
    GIB,
    backward_bytes,
    bytes_per_device,
    candidate_meshes,
    device_memory,
    forward_bytes,
    kept_bytes,
    usable_memory,
)
from jaxrl_lm.runtime._mesh import (
    GATHERED,
    TRAINING,
    constrain,
    count_slices,
    describe_mesh,
    make_mesh,
    on_cpu,
    param_shardings,
    power_of_two,
    replicated,
    round_up,
    row_shards,
    sharding,
    shardings_of,
    with_shardings,
)
from jaxrl_lm.runtime._microbatches import Packed, pack
from jaxrl_lm.runtime._model import (
    Model,
    check_context,
    check_same_tokens,
    check_stop_ids,
    describe_model,
    load_model,
    load_weights,
    merge_stored_adapter,
    with_adapter,
    with_heads,
)
from jaxrl_lm.runtime._packing import ActionIndex, Batch, Bucket, abstract_batch, microbatch_mask
from jaxrl_lm.runtime._queue import sum_results, wait_for_memory
from jaxrl_lm.runtime._reading import read_groups, reading_bucket
from jaxrl_lm.runtime._readouts import READOUTS, WIDE_OUTPUTS, outermost_readouts, read_all, read_together
from jaxrl_lm.runtime._sharing import Deduplicated, DeduplicatingJit
from jaxrl_lm.runtime._trees import outline
