"""Entry point of a replica with rank > 0. Rank 0 starts it, and sends the session through a private pipe."""

import os
import pickle
import signal
import sys
import threading

from pca_synth.training.distributed import DistributedProcessGroup


def _exit_with_parent() -> None:
    """The pipe closes when rank 0 ends, however it does."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    # SIGINT reaches the whole process group; rank 0 handles it, and terminates this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    rank, session = int(sys.argv[1]), pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Tells rank 0 that it will not wait in vain at the rendezvous.
    print(flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    session.train_replica(
        DistributedProcessGroup(rank, session.replicas, sys.argv[2], session.get_device(rank)), lambda _: None
    )
