"""A real Podman and a real one-node Slurm, set up in scratch directories. Both need root."""

import os
import socket
import subprocess

import pytest

import pca_synth
from paths import get_wheel_directory, require_programs
from pca_synth.pipeline.phantoms import write_phantom_cohorts
from podman_setup import build_base_image, write_podman_configuration
from waiting import wait_until


@pytest.fixture(scope="session")
def cohorts(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / 'scans, "né" 患者: 1'
    write_phantom_cohorts(directory, {"contoured": 3, "population": 8, "test": 2}, spacing=6.0)
    return directory


@pytest.fixture(scope="session")
def podman(tmp_path_factory):
    """The name of a base image, in a Podman that works on build machines."""
    require_programs("podman", "debootstrap", "runc")
    directory = tmp_path_factory.mktemp("podman")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(write_podman_configuration(directory)))
        # Otherwise the libraries' two gigabytes are stored twice, for a cache that no test reads.
        patch.setenv("BUILDAH_LAYERS", "false")
        yield build_base_image(directory)


@pytest.fixture(scope="session")
def image(podman):
    return pca_synth.build_image("podman", base_image=podman, wheels=get_wheel_directory())


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    require_programs("slurmctld", "slurmd", "sbatch")
    directory, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = first.getsockname()[1], second.getsockname()[1]
    (directory / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={ports[0]}
        SlurmdPort={ports[1]}
        SlurmUser=root
        AuthType=auth/none
        CredType=cred/none
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        SchedulerParameters=batch_sched_delay=0,sched_interval=1
        SlurmdParameters=config_overrides
        KillWait=5
        StateSaveLocation={directory}/state
        SlurmdSpoolDir={directory}/spool
        SlurmctldPidFile={directory}/controller.pid
        SlurmdPidFile={directory}/node.pid
        NodeName={host} NodeAddr=127.0.0.1 CPUs=2
        PartitionName=main Nodes=ALL Default=YES State=UP
    """)
    with pytest.MonkeyPatch.context() as patch, (directory / "log").open("w") as log:
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        daemons = [
            subprocess.Popen([name, "-D"], stdout=log, stderr=log, env=os.environ) for name in ("slurmctld", "slurmd")
        ]
        try:
            wait_until(
                lambda: "idle" in subprocess.run(["sinfo", "-h", "-o%T"], capture_output=True, text=True).stdout, 60
            )
            yield
        finally:
            for daemon in daemons:
                daemon.terminate()
                daemon.wait()
