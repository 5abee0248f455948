"""Data-parallel training with one process per GPU. Rank 0 is this process; only it reports and saves."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from pca_synth.errors import RunError

TIMEOUT = timedelta(minutes=10)
EXIT_TIMEOUT_SECONDS = 2


class ProcessGroup:
    """Single-process group: `rank` is 0 and collective operations are no-ops."""

    rank = 0

    def wrap_network(self, network: nn.Module) -> nn.Module:
        return network

    def broadcast_scalar(self, value: float) -> float:
        """The `value` of rank 0."""
        return value

    def all_reduce_buffers(self, network: nn.Module) -> None:
        """Average the running statistics, which batch renormalisation uses even while training."""

    def verify_weights(self, network: nn.Module) -> None:
        """Raise if the replicas' weights differ."""


class DistributedProcessGroup(ProcessGroup):
    def __init__(self, rank: int, world_size: int, rendezvous_file: str, device: str) -> None:
        self.rank, self._world_size, self._device = rank, world_size, torch.device(device)
        if sys.platform == "linux":
            # All replicas are on one host: the loopback interface exposes no port, and works in a container without a
            # network.
            for library in ("GLOO", "NCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device.index or 0)
        # Scalars go through gloo, which neither waits for the GPU nor, unlike NCCL, for a replica that has died.
        backend = "cpu:gloo,cuda:nccl" if self._device.type == "cuda" and distributed.is_nccl_available() else "gloo"
        store = distributed.FileStore(rendezvous_file, world_size)
        distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=TIMEOUT)

    def wrap_network(self, network: nn.Module) -> nn.Module:
        return DistributedDataParallel(network, broadcast_buffers=False)

    def broadcast_scalar(self, value: float) -> float:
        scalar = torch.tensor(value, dtype=torch.float64)
        distributed.broadcast(scalar, 0)
        return scalar.item()

    def all_reduce_buffers(self, network: nn.Module) -> None:
        buffers = list(network.buffers())
        flat = torch.cat(buffers)
        distributed.all_reduce(flat)
        for buffer, total in zip(buffers, flat.split([len(buffer) for buffer in buffers]), strict=True):
            buffer.copy_(total / self._world_size)

    def verify_weights(self, network: nn.Module) -> None:
        weights = torch.cat([tensor.flatten() for tensor in network.state_dict().values()])
        minimum, maximum = weights.clone(), weights.clone()
        distributed.all_reduce(minimum, distributed.ReduceOp.MIN)
        distributed.all_reduce(maximum, distributed.ReduceOp.MAX)
        if not torch.equal(minimum, maximum):
            raise RunError(
                f"The weights of the {self._world_size} replicas differ. Train with --gpus 1, and please report this."
            )


@contextmanager
def start_process_group(session: object, replica_count: int, device: str) -> Iterator[ProcessGroup]:
    """The group of rank 0. The other replicas train `session`, and end with the block."""
    if replica_count == 1:
        yield ProcessGroup()
        return
    thread_count, processes = torch.get_num_threads(), []
    threads_per_replica = max(thread_count // replica_count, 1)
    variables = os.environ | {"OMP_NUM_THREADS": str(threads_per_replica), "PYTHONPATH": str(Path(__file__).parents[2])}
    with tempfile.TemporaryDirectory() as directory:
        try:
            # Not multiprocessing, which would run a user's unguarded script again in each replica.
            for rank in range(1, replica_count):
                command = [sys.executable, "-m", "pca_synth.training.replica", str(rank), f"{directory}/rendezvous"]
                processes.append(
                    subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)
                )
            for process in processes:
                assert process.stdin and process.stdout
                pickle.dump(session, process.stdin)
                process.stdin.flush()
                if not process.stdout.readline():
                    raise BrokenPipeError
            torch.set_num_threads(threads_per_replica)
            yield DistributedProcessGroup(0, replica_count, f"{directory}/rendezvous", device)
        except RunError:
            raise
        except (RuntimeError, BrokenPipeError) as error:
            for rank, process in enumerate(processes, start=1):
                with suppress(subprocess.TimeoutExpired):
                    if status := process.wait(EXIT_TIMEOUT_SECONDS):
                        raise RunError(
                            f"Replica {rank} stopped (status {status}), perhaps for lack of memory. Finished work is "
                            "kept: run the same command again to continue."
                        ) from error
            raise
        finally:
            for process in processes:
                process.kill()
                process.communicate()
            torch.set_num_threads(thread_count)
            if distributed.is_initialized():
                distributed.destroy_process_group()
