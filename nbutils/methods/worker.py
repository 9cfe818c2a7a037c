"""One of a method's processes under torchrun. It holds only its own shard of each weight."""

import os
import socket
import sys
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pandas as pd
import psutil
import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from nbutils.errors import UnlearnError
from nbutils.files import read_json, write_json, write_text
from nbutils.methods import vectors
from nbutils.methods.catalogue import find_method
from nbutils.methods.outcome import fit
from nbutils.methods.training import Job
from nbutils.model import loading
from nbutils.model.forward import fast_path_is_exact
from nbutils.model.network import ModelFiles, blocks, from_config, miniature
from nbutils.model.placement import device_for
from nbutils.model.tokens import encoder_of
from nbutils.params import Params, without_plugins


def load_sharded(params: Params, device: torch.device) -> loading.LanguageModel:
    """Build the model empty, shard it, then read only this process's rows from the files."""
    files = ModelFiles(params)
    source, fast = files.checkpoint, fast_path_is_exact(miniature(files))
    with init_empty_weights(include_buffers=False):
        network = from_config(files.config, params)
    network.tie_weights()
    lm = loading.assemble(network, encoder_of(files), source, files.compute, fast)

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*blocks(network), lm.scorer]:
        fully_shard(module, mesh=mesh)
    for module in lm.scorer.modules():
        if isinstance(module, FSDPModule):
            # The step divides by the whole batch's tokens, so gradients are summed, not averaged.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)

    buffers = dict(network.named_buffers())
    lm.scorer.to_empty(device=device)
    stored = network.state_dict()  # some buffers are learnt, such as a router's bias
    for name, buffer in buffers.items():
        network.get_buffer(name).copy_(source.read(network, name) if name in stored else buffer)
    for name, weight in network.named_parameters():
        vectors.local(weight).copy_(source.read(network, name, vectors.local_rows(weight)))
    return lm


def _exit_with(pid: int) -> None:
    """Stop if the notebook is killed: an orphan would keep writing into its run folder."""
    while psutil.pid_exists(pid):
        time.sleep(1)
    os._exit(1)


def _work(job_file: Path) -> None:
    # OPT's layers return views, but nothing writes to them in place, which is what FSDP2 fears.
    warnings.filterwarnings("ignore", ".*FSDPOPTDecoderLayer.* returned a view")
    job = read_json(job_file)
    params = without_plugins(job["params"])
    if job["owner"]["host"] == socket.gethostname():
        threading.Thread(target=_exit_with, args=[job["owner"]["pid"]], daemon=True).start()
    device = torch.device("cpu")
    if device_for(params.compute) == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if device.index >= torch.cuda.device_count():
            raise UnlearnError("num_processes asks for more processes on a node than it has GPUs.")
        torch.cuda.set_device(device)
    timeout = timedelta(minutes=params.launch.timeout_minutes)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    if dist.get_world_size() != params.num_processes:
        raise UnlearnError(
            f"{dist.get_world_size()} processes started, not {params.num_processes}."
        )
    rows, folder = pd.DataFrame(job["rows"]), job_file.parent.parent
    training = Job(params, job["name"], rows, job["strength"], folder)
    fit(find_method(job["method"]), training, load_sharded(params, device))
    dist.barrier()
    if dist.get_rank() == 0:
        write_json(job_file.with_name("result.json"), training.history)
    dist.destroy_process_group()


if __name__ == "__main__":
    job_file = Path(sys.argv[1])
    try:
        _work(job_file)
    except Exception as error:
        message = f"Process {os.environ['RANK']}: {type(error).__name__}: {error}"
        write_text(job_file.with_name(f"error-{os.environ['RANK']}.txt"), message)
        raise
