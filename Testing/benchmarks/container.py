"""The same training, of several minutes, locally and in Podman. Needs what `make test-container` needs.

`keep=DIR` keeps the trained project.
"""

import os
import shutil

import pca_synth
from benchmarks.timing import time_command
from paths import DATA, get_wheel_directory
from podman_setup import build_base_image, write_podman_configuration
from support import FIVE_ORGANS


def run_benchmark(scratch, steps="2200", keep=""):
    os.environ["CONTAINERS_CONF"] = str(write_podman_configuration(scratch))
    pca_synth.build_image("podman", base_image=build_base_image(scratch), wheels=get_wheel_directory())
    pca_synth.learn(DATA / "openkbp/contoured", DATA / "openkbp/population", scratch / "local", structures=FIVE_ORGANS)
    shutil.copytree(scratch / "local", scratch / "podman")
    seconds = {
        on: time_command("train", scratch / on, "--steps", steps, "--on", on)["seconds"] for on in ("local", "podman")
    }
    if keep:
        shutil.copytree(scratch / "local", keep)
    models = {(scratch / on / "model.safetensors").read_bytes() for on in seconds}
    assert len(models) == 1, "the container's model differs from the local one"
    return seconds | {"added": round(seconds["podman"] / seconds["local"] - 1, 3)}
