"""A cloud on this machine. Its tools come first on the PATH, so that no test can reach a real one."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

TOKEN = "hf_notARealToken0123456789"
ACCOUNT = "7-compute@lab.test"
WHERE = ["--name=pod", "--zone=us-east5-b"]
DATA = ["--config.model.path=gs://bucket/model", "--config.data.path=gs://bucket/pairs.jsonl"]
RUN = ["launch", "run", "dpo", *WHERE, "--workdir=gs://bucket/run", "--poll=0.05", *DATA]
GKE = ["launch", "gke", "dpo", *WHERE, "--project=lab", "--cluster=c1", "--image=registry.test/lab/job", *DATA]
GKE += ["--workdir=gs://bucket/run", "--tpu=v6e-16"]
RECIPE = """
import jaxrl_lm

def get_config():
    config = jaxrl_lm.get_config("dpo")
    config.loss.fn, config.loss.beta = {fn}, 0.5
    return config
"""


def iam(project, bucket):
    """gcloud's answers if the project and the bucket give these roles to these members. None cannot be read."""

    def policy(members):
        return {"bindings": [{"role": role, "members": [member]} for role, member in members.items()]}

    read, write = ["storage.objects.get", "storage.objects.list"], ["storage.objects.create", "storage.objects.delete"]
    tpus = ["tpu.nodes.delete", "tpu.nodes.list"]
    roles = {"roles/storage.objectViewer": read, "roles/storage.objectAdmin": read + write, "writer": write}
    roles |= {"roles/editor": tpus, "roles/tpu.admin": tpus}
    answers = {f"iam roles describe {role}": {"includedPermissions": x} for role, x in roles.items()}
    answers["compute project-info describe"] = {"name": "lab", "defaultServiceAccount": ACCOUNT}
    answers["projects get-iam-policy lab"] = policy(project)
    answers["projects get-ancestors-iam-policy 7"] = [{"type": "project", "id": "7", "policy": policy(project)}]
    uniform = {"uniformBucketLevelAccess": {"enabled": True}}
    answers["storage buckets describe gs://bucket"] = {"projectNumber": "7", "iamConfiguration": uniform}
    if bucket is not None:
        answers["storage buckets get-iam-policy gs://bucket"] = policy(bucket)
    return answers


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Cloud:
    def __init__(self, root):
        self.root = root
        double = shlex.join([sys.executable, "-IS", str(Path(__file__).with_name("gcloud_double.py"))])
        for tool in ("gcloud", "docker", "xpk"):
            write_script(root / "bin" / tool, f'CLOUD_DOUBLE={shlex.quote(str(root))} exec {double} {tool} "$@"')
        # Installs nothing: an environment's Python is whatever `trains` has made it.
        uv = 'if [[ $1 == venv ]]; then mkdir -p "${@: -1}/bin" && cp "$CLOUD/python" "${@: -1}/bin"; fi'
        write_script(root / "worker-bin/uv", uv)
        write_script(root / "worker-bin/sudo", 'echo "$*" >>"$CLOUD/sudo"')
        self.answers({})
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        kept = ("JAX_COMPILATION_", "JAX_PERSISTENT_", "JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY", "NO_GCE_CHECK")
        self.login = {name: x for name, x in os.environ.items() if name.startswith(kept)}
        self.login |= {"PATH": f"{root}/worker-bin:{root}/bin:/usr/bin:/bin", "CLOUD": str(root), "HF_HUB_OFFLINE": "1"}
        (root / "login.json").write_text(json.dumps(self.login | {"JAX_COORDINATOR_ADDRESS": address}))
        self.trains("echo trained")

    def trains(self, script):
        """Sets what runs in place of Python. There, `first` holds until the host has been started a second time."""
        count = 'echo >>"$CLOUD/starts-$HOSTNAME"; first() { (($(wc -l <"$CLOUD/starts-$HOSTNAME") == 1)); }'
        write_script(self.root / "python", f"{count}\n{script}")

    def answers(self, by_command):
        """Sets what gcloud says of projects, buckets and roles. Whatever is left out may not be read."""
        (self.root / "answers.json").write_text(json.dumps(by_command))

    def will(self, event, times=1):
        (self.root / event).write_text(str(times))

    def gcloud(self, *words):
        return subprocess.run([self.root / "bin/gcloud", *words], capture_output=True, text=True).stdout

    @property
    def calls(self):
        return self._read("calls.jsonl")

    @property
    def calls_of_workers(self):
        return self._read("worker-calls.jsonl")

    def _read(self, name):
        path = self.root / name
        return [json.loads(x) for x in path.read_text().splitlines()] if path.exists() else []

    @property
    def changes(self):
        """Each creation and deletion that was asked for from outside the TPU."""
        return [x[4] for x in self.calls if x[1:3] == ["compute", "tpus"] and x[4] in ("create", "delete")]

    @property
    def starts(self):
        """How often training began on each host."""
        return [len(x.read_text()) for x in sorted(self.root.glob("starts-*"))]

    @property
    def exists(self):
        return (self.root / "tpu.json").exists()

    def close(self):
        (self.root / "login-expired").unlink(missing_ok=True)
        if self.exists:
            tpu = json.loads((self.root / "tpu.json").read_text())
            if tpu["state"] == "SUSPENDING":
                self.gcloud("compute", "tpus", "queued-resources", "list")
            self.gcloud("compute", "tpus", "queued-resources" if tpu["queued"] else "tpu-vm", "delete", tpu["name"])
