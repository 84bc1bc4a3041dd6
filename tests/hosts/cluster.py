"""Starts CPU processes that make a real JAX cluster on loopback. Run as a module, this is one of them."""

import functools
import os
import socket
import subprocess
import sys
import tempfile
import time

from tests.helpers import ROOT


class Cluster:
    """`count` processes that run a `jaxrl-lm` command or, after `call`, a function of scenarios.py or programs.py."""

    def __init__(self, arguments, count=2, devices=2, each=lambda index: {}):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{free.getsockname()[1]}"
        self.logs, self.processes = [tempfile.TemporaryFile("a+") for _ in range(count)], []  # noqa: SIM115
        for index, log in enumerate(self.logs):
            env = {"JAX_NUM_CPU_DEVICES": devices, "PYTHONHASHSEED": index + 1} | each(index)
            if count > 1:
                env |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": count, "JAX_PROCESS_ID": index}
            command = [sys.executable, "-m", __name__, *map(str, arguments)]
            env = os.environ | {key: str(x) for key, x in env.items()}
            self.processes.append(subprocess.Popen(command, env=env, cwd=ROOT, stdout=log, stderr=log))

    def is_running(self):
        return all(process.poll() is None for process in self.processes)

    def wait(self, seconds=900):
        """The exit statuses. A cluster that hangs fails the test."""
        end = time.monotonic() + seconds
        try:
            return [process.wait(max(end - time.monotonic(), 0)) for process in self.processes]
        except subprocess.TimeoutExpired:
            raise AssertionError(f"The cluster hangs: {self.outputs}") from None
        finally:
            for process in self.processes:
                process.kill()

    def succeed(self):
        assert not any(self.wait()), "\n\n".join(x[-3000:] for x in self.outputs)
        return self

    @property
    def outputs(self):
        return [os.pread(log.fileno(), 10**7, 0).decode(errors="replace") for log in self.logs]


def _main():
    from jax._src.lib import _jax

    from jaxrl_lm import cli, hosts
    from tests.hosts import programs, scenarios

    # By default Gloo listens at whatever the machine's name resolves to.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    if sys.argv[1] != "call":
        sys.exit(cli.main())
    hosts.join(False)
    (vars(programs) | vars(scenarios))[sys.argv[2]](*sys.argv[3:])


if __name__ == "__main__":
    _main()
