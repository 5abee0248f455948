"""The package as users get it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import fields, is_dataclass

import pytest

from paths import ROOT
from pca_synth.settings import Settings

MAIN_WITH_FEW_PHANTOMS = """
from pca_synth.cli.main import main
from pca_synth.pipeline.phantoms import COHORT_SIZES

COHORT_SIZES.update(contoured=2, population=2, test=1)
main()
"""


def run_command(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(tmp_path, route):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "PCASynth", source / "PCASynth", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    shutil.copytree(ROOT / "Docker", source / "Docker")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run_command(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, cwd=source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            run_command("git", *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    run_command(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, cwd=tmp_path)
    shutil.rmtree(source)
    # The dependencies are borrowed. Their directory's own .pth files, which lead to the checkout, are not read.
    libraries = next((tmp_path / "env/lib").glob("*/site-packages"))
    libraries.joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert str(tmp_path) in run_command(python, "-c", "import pca_synth; print(pca_synth.__file__)", cwd=tmp_path)
    for path in (ROOT / "PCASynth/pca_synth").rglob("*.py"):
        assert (libraries / path.relative_to(ROOT / "PCASynth")).is_file()
    assert all((libraries / "pca_synth/container" / name).is_file() for name in ("Dockerfile", "compile_bytecode.py"))
    assert "demo" in run_command(tmp_path / "env/bin/pcasynth", "--help", cwd=tmp_path)
    # Both routes install the same files, so one run of the demo covers them.
    if route == "wheel":
        output = run_command(python, "-c", MAIN_WITH_FEW_PHANTOMS, "demo", "--minutes", "0.02", cwd=tmp_path)
        assert "generated phantom" in output and "Mean Dice" in output
        assert (tmp_path / "pcasynth-demo/overlay.png").read_bytes().startswith(b"\x89PNG")


def list_imported_modules(*modules):
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    return set(run_command(sys.executable, "-c", code, cwd=ROOT).split())


def test_help_loads_no_heavy_library_and_learning_no_torch():
    assert not list_imported_modules("pca_synth.cli.main") & {"numpy", "torch", "SimpleITK", "pydantic"}
    assert "torch" not in list_imported_modules(
        *(f"pca_synth.api.{name}" for name in ("learn", "register", "synthesize"))
    )


def test_common_commands_load_no_slow_scipy_package():
    assert "scipy.stats" not in list_imported_modules(*(f"pca_synth.api.{name}" for name in ("segment", "train")))
    assert "scipy.spatial" not in list_imported_modules("pca_synth.api.convert")


def test_numerical_code_needs_only_numerical_libraries():
    modules = list_imported_modules(
        "pca_synth.registration.demons", "pca_synth.shape.fitting", "pca_synth.training.session"
    )
    assert not modules & {"SimpleITK", "pydicom", "pydantic", "safetensors", "typer", "threadpoolctl"}


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs/settings.md").read_text("utf-8")
    for section in fields(Settings):
        for field in fields(section.type) if is_dataclass(section.type) else [section]:
            assert re.search(rf"\| `{field.name}` \|.*{re.escape(field.metadata['description'])}", manual), field.name
