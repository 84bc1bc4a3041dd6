"""Runs a training job on Cloud TPUs, and restarts it after a preemption. docs/launch.md describes it.

    _actions      what each action of `jaxrl-lm launch` does, on TPU VMs and on GKE
    _job          the job, and the local files and modules that it needs
    _bundle       packs the job for the workers, with its requirements and settings
    _preflight    checks the packed job in a new process, before anything is rented
    _credentials  secrets for the workers, gcloud's ssh key, and the permissions of the TPU's service account
    _gcloud       builds and runs gcloud's commands, and reads its listings
    _supervisor   starts the job on the workers, follows it, and decides when to restart
    scripts/      what runs on the workers

The names in `__init__.pyi` are imported on first use: `_preflight` and `_credentials` also run by `python -m`, which
warns of a module that its package has imported already, and fetching secrets should not load JAX.
"""

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)
