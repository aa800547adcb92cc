"""Starts real jobs on loopback, and makes sure that they end."""

import atexit
import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path

import toolchains
from distributed import fork_server

ROOT = fork_server.ROOT
_JOB_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHELASTIC_", "_MEGATRON_KERNELS_JOB"),
    *("PMI", "MPI_LOCAL", "OMPI_", "MV2_COMM_", "PALS_", "ALPS_", "JSM_", "FLUX_", "SLURM_"),
)
_PORTS = range(10000, 20000)  # below those that Linux gives to any socket that names none
_claims = []


def free_port():
    """A TCP port that no other test, in this process or another, is given in the meantime.

    A job binds its port seconds later. So the claim is the UDP port of the same number, which
    this process holds for its next 100 calls.
    """
    if len(_claims) == 100:
        _claims.pop(0).close()
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            atexit.register(claim.close)
            return port
    raise OSError(f"found no free port in {_PORTS}")


def environment(**extra):
    """This process's, without any job that it may be part of."""
    kept = {name: v for name, v in os.environ.items() if not name.startswith(_JOB_VARIABLES)}
    return {
        **kept,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_PORT": str(free_port()),
        **{name: str(value) for name, value in extra.items()},
    }


def launcher(name, ranks):
    """The words that go before `megatron_kernels ARGUMENTS`."""
    if name == "forked":
        return [sys.executable, Path(__file__).with_name("forked_ranks.py"), str(ranks), "-m"]
    if name == "torchrun":
        place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *place,
            f"--nproc-per-node={ranks}",
            "-m",
        ]
    if name == "deepspeed":
        place = ["--hostfile=/dev/null", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
        return [
            sys.executable,
            "-m",
            "deepspeed.launcher.runner",
            *place,
            f"--num_gpus={ranks}",
            "--module",
        ]
    if name == "mpich":
        mpiexec = str(toolchains.require("mpich"))
        place = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        return [mpiexec, *place, "-n", str(ranks), sys.executable, "-m"]
    assert name is None and ranks == 1
    return [sys.executable, "-m"]


def start(command, env, cwd=None):
    command = [str(word) for word in command]
    if fork_server.can_start(command, env):
        return fork_server.Process(command, env, cwd)
    return subprocess.Popen(
        command,
        env=env,
        cwd=cwd,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )


def finish(process, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    except BaseException:
        os.killpg(process.pid, signal.SIGTERM)  # launchers pass this one on to their ranks
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(command, cwd=None, timeout=300, **extra):
    """Runs a command that must succeed."""
    done = finish(start(command, environment(**extra), cwd), timeout)
    assert done.returncode == 0, f"{done.stdout[-3000:]}\n{done.stderr[-20000:]}"
    return done


def each_rank(command, ranks, **extra):
    """Runs a job with no launcher, so that nothing ends one rank because another has ended."""
    job = environment(WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", CUDA_VISIBLE_DEVICES="", **extra)
    places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks))
    processes = [start(command, job | place) for place in places]
    return [finish(process, timeout=120) for process in processes]
