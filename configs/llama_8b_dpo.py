"""DPO on all weights of Llama 3.1 8B, for a v6e-64. Set `data.path` to your pairs. See docs/tutorials/pod.md."""

from ml_collections import ConfigDict

import jaxrl_lm


def get_config() -> ConfigDict:
    config = jaxrl_lm.get_config("dpo")
    config.model.path = "meta-llama/Llama-3.1-8B-Instruct"
    config.max_length = 4096
    config.batch_size = 128
    config.optimizer.learning_rate = 5e-7
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup_fraction = 0.1
    config.eval.holdout = 128
    config.checkpoint_every = 50
    config.keep_checkpoints = 2
    return config
