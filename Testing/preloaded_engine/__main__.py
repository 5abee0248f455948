"""`python -m preloaded_engine COMMAND...`: runs the command with that interpreter as PCASYNTH_TEST_PYTHON."""

import gc
import json
import os
import runpy
import shlex
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

from pca_synth.startup import tune_process

ROOT = Path(__file__).parents[2]


class ForkServer(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    timeout, block_on_close = 0.2, False


class RequestHandler(socketserver.StreamRequestHandler):
    """Runs in the fork, with the client's arguments, environment, directory and standard streams."""

    def handle(self):
        os.setsid()
        for target, descriptor in enumerate(socket.recv_fds(self.request, 1, 3)[1]):
            os.dup2(descriptor, target)
        # The server's stream objects remember whether its own descriptors are seekable.
        sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))
        (module, *sys.argv[1:]), environment, directory = json.loads(self.rfile.readline())
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(directory)
        tempfile.tempdir = None
        threading.Thread(target=self.exit_with_client, daemon=True).start()
        status = run_module(module)
        sys.stdout.flush()
        sys.stderr.flush()
        self.request.sendall(bytes([status]))
        os._exit(status)

    def exit_with_client(self):
        self.request.recv(1)
        os.killpg(0, signal.SIGKILL)


def run_module(module):
    """Returns its exit status."""
    if module != "pca_synth":
        del sys.modules[module]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as error:
        return error.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def main(command):
    environment = dict(os.environ)
    tune_process()
    runpy.run_path(str(ROOT / "Docker/compile_bytecode.py"))
    gc.freeze()
    with tempfile.TemporaryDirectory() as directory, ForkServer(f"{directory}/socket", RequestHandler) as server:
        interpreter, client = Path(directory, "python"), Path(__file__).with_name("client.py")
        arguments = sys.executable, "-I", "-S", str(client), server.server_address
        interpreter.write_text(f'#!/bin/sh\nexec {shlex.join(arguments)} "$@"\n')
        interpreter.chmod(0o755)
        with subprocess.Popen(command, env=environment | {"PCASYNTH_TEST_PYTHON": str(interpreter)}) as process:
            while process.poll() is None:
                server.handle_request()
    return process.returncode


sys.exit(main(sys.argv[1:]))
