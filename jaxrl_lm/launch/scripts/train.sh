#!/usr/bin/env bash
# Becomes the job's `jaxrl-lm train`, among the user's files.
set -euo pipefail
cd "$(dirname "$0")"
job=$PWD
root=$(dirname "$job")
PATH=$root/venv-$(<python-version)/bin:$PATH

# Without this, JAX falls back to the CPU when the TPU cannot be opened.
export JAX_PLATFORMS=${JAX_PLATFORMS:-tpu,cpu} PYTHONUNBUFFERED=1
arguments=() mounted="" memory=0
# shellcheck source=/dev/null
source settings.sh
if [[ -f $root/secrets ]]; then
  # shellcheck source=/dev/null
  source "$root/secrets"
  rm "$root/secrets"
elif [[ -n ${JAXRL_LM_SECRET:-} ]]; then
  secrets=$(python -P -m jaxrl_lm.launch._credentials "$JAXRL_LM_SECRET")
  eval "$secrets"
fi
if [[ -n $mounted && ! -d $mounted ]]; then
  echo "error: $mounted is not mounted on $HOSTNAME. Mount it in a script, and give that as --setup." >&2
  exit 1
fi
if ((memory)); then # The weights may not fit the boot disk, so they are downloaded into this many bytes of memory.
  export HF_HOME=${HF_HOME:-/dev/shm/jaxrl-lm-$UID/hub} JAXRL_LM_CACHE=${JAXRL_LM_CACHE:-/dev/shm/jaxrl-lm-$UID/cache}
  if (($(df --block-size=1 --output=size /dev/shm | tail -n 1) < memory)); then
    sudo -n mount -o "remount,size=$memory" /dev/shm || echo "/dev/shm could not be enlarged for the weights." >&2
  fi
fi
cd "$job/files"
exec python -P -m jaxrl_lm.cli train "${arguments[@]}"
