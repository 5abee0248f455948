"""`client.py SOCKET ARGUMENTS...`: stands for the engine's process, and ends when its fork does."""

import json
import os
import signal
import socket
import sys

address, *arguments = sys.argv[1:]
if arguments[:2] not in (["-m", "pca_synth"], ["-m", "pca_synth.cli.worker"]):
    os.execv(sys.executable, [sys.executable, *arguments])
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(address)
    socket.send_fds(connection, [b"\0"], [0, 1, 2])
    connection.sendall(json.dumps([arguments[1:], dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109
    if not (status := connection.recv(1)):
        os.kill(os.getpid(), signal.SIGKILL)
    sys.exit(status[0])
