"""Starting a method's workers with torchrun, and relaying their output and their failure."""

import codecs
import os
import socket
import subprocess
import sys

import psutil

from nbutils.errors import UnlearnError
from nbutils.files import read_json, resolve_path, write_json
from nbutils.methods.training import Job
from nbutils.model.placement import free_memory
from nbutils.model.preflight import check_shardable
from nbutils.params import Params
from nbutils.progress import bar_stream


def train_sharded(method: str, job: Job) -> None:
    """As `fit` does, but in `num_processes` workers that each hold a part of every weight."""
    params, work = job.params, job.folder
    assert work
    check_shardable(params)
    free_memory()
    job_file = work / "checkpoints" / "job.json"
    for old in job_file.parent.glob("error-*"):
        old.unlink()
    settings = params.model_dump(mode="json", exclude={"launch": {"prefix", "nodes", "rendezvous"}})
    owner = {"host": socket.gethostname(), "pid": os.getpid()}
    task = {"name": job.name, "rows": job.rows.to_dict("list"), "strength": job.strength}
    write_json(job_file, task | {"method": method, "params": settings, "owner": owner})
    worker = ["-m", "nbutils.methods.worker", str(job_file)]
    status = _run([*_torchrun(params, work.name), *worker])
    if status:
        # The first to fail holds the cause; the others only lost contact with it.
        errors = sorted(job_file.parent.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
        cause = errors[0].read_text("utf-8") if errors else "Its output is above."
        raise UnlearnError(f"A worker of {job.label} failed (exit status {status}). {cause}")
    job.history = read_json(job_file.with_name("result.json"))


def _torchrun(params: Params, job_name: str) -> list[str]:
    launch = params.launch
    command = [*launch.prefix, sys.executable, "-m", "torch.distributed.run"]
    command += [
        f"--nnodes={launch.nodes}",
        f"--nproc-per-node={params.num_processes // launch.nodes}",
    ]
    # Port 0 asks for a free one, so that runs on one machine do not meet.
    endpoint = launch.rendezvous or "127.0.0.1:0"
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-id={job_name}"]
    if endpoint.startswith("127.0.0.1:"):
        command.append("--local-addr=127.0.0.1")
    return command


def _run(command: list[str]) -> int:
    environment = {"OMP_NUM_THREADS": "1"} | dict(os.environ)
    try:
        process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=resolve_path("."),
            env=environment,
        )
    except FileNotFoundError:
        raise UnlearnError(
            f"launch.prefix starts with '{command[0]}', which was not found."
        ) from None
    assert process.stdout is not None
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    try:
        # A notebook shows only what passes through Python's own streams.
        while chunk := os.read(process.stdout.fileno(), 4096):
            print(decoder.decode(chunk), end="", file=bar_stream(), flush=True)
        return process.wait()
    finally:
        process.stdout.close()
        if process.poll() is None:
            process.terminate()  # torchrun passes this on to its workers
            psutil.wait_procs([psutil.Process(process.pid)], timeout=30)
