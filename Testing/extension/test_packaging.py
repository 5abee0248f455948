"""The extension as it is installed, its batch script, and the manual's examples."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import slicer

from paths import ENGINE_PYTHON, FAST_SETTINGS, ROOT, get_wheel_directory, require_programs
from slicer_backend import get_startup_environment, run_script

BATCH_SCRIPT = ROOT / "PCASynth/Resources/Scripts/batch.py"
RUN_MODULE_SCRIPT = ROOT / "Testing/real_slicer/run_module.py"


def extract_code_blocks(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    return blocks


def test_cmake_install_tree_loads_modules_and_installs_engine(phantoms, tmp_path):
    require_programs("cmake")
    build, prefix = tmp_path / "build", tmp_path / "Slicer extensions é"
    stub_option = f"-DSlicer_DIR={Path(__file__).with_name('cmake_stub')}"
    for arguments in (["-S", ROOT, "-B", build, stub_option], ["--install", build, "--prefix", prefix]):
        subprocess.run(["cmake", *arguments], env=get_startup_environment(), check=True, capture_output=True)
    installed = prefix / "lib/qt-scripted-modules"
    assert sorted(path.stem for path in installed.glob("*.py")) == ["PCASynth", "PCASynthSegment", "PCASynthTrain"]
    assert (installed / "pca_synth/container/Dockerfile").is_file() and (
        installed / "Resources/Scripts/batch.py"
    ).is_file()

    arguments = "first_use", get_wheel_directory(), phantoms / "test"
    # Compiling every library takes over a minute, and this test imports few of their modules.
    options = {"python": None, "variables": {"UV_COMPILE_BYTECODE": "0"}, "has_window": True}
    result = run_script(tmp_path, RUN_MODULE_SCRIPT, *arguments, modules=[installed], **options)
    assert result.returncode == 0, result.stderr
    status, engine, directories = json.loads((tmp_path / "first_use.json").read_text())
    assert status == "2 cases, 0 with problems."
    assert engine.startswith(f"The engine runs in {tmp_path}/home/PCASynth/engine/bin/python. It has torch")
    assert str(ROOT) not in " ".join(directories)
    shutil.rmtree(tmp_path / "home")


def test_catalogue_entry_has_required_keys():
    assert {"$schema", "category", "scm_url"} <= json.loads((ROOT / "PCASynth.json").read_text()).keys()


def test_scripting_examples_run(phantoms, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(phantoms, tmp_path / "work"))
    namespace = {"slicer": slicer}
    budget = f"steps=50, settings={str(FAST_SETTINGS)!r}"
    for block in extract_code_blocks("scripting.md", "python"):
        # Only the installation and the training time differ from the page.
        exec(block.replace("engine.install()", "engine.describe()").replace("minutes=10", budget), namespace)
    assert namespace["task"].wait()["steps"] == 50
    assert Path("export/phantom_10/rtstruct.dcm").is_file()
    assert slicer.util.arrayFromTableColumn(namespace["table"], "Dice").min() > 0.5


def test_batch_examples_run(phantoms, tmp_path):
    working_directory = shutil.copytree(phantoms, tmp_path / "work")
    shutil.copytree(phantoms / "test", working_directory / "new-scans")
    for block in extract_code_blocks("batch.md", "sh"):
        for line in block.replace("\\\n", "").splitlines():
            arguments = shlex.split(
                line.replace("--minutes 10", "--steps 8").replace("/opt/engine/bin/python", ENGINE_PYTHON)
            )
            result = run_script(working_directory, BATCH_SCRIPT, *arguments[arguments.index("--") :], python=None)
            assert result.returncode == 0, result.stderr
    assert (working_directory / "project/scores.csv").is_file() and (working_directory / "review.mrb").is_file()
    assert len(list(working_directory.glob("contours/*/rtstruct.dcm"))) == 2


@pytest.mark.parametrize(
    ("arguments", "python", "status", "text"),
    [
        (["segment", "absent.safetensors", "absent", "--out", "out"], ENGINE_PYTHON, 2, "absent does not exist"),
        (["segment"], ENGINE_PYTHON, 2, "usage"),
        (["run", "cases", "--out", "out"], None, 1, "not set up"),
    ],
)
def test_batch_script_propagates_exit_status(tmp_path, arguments, python, status, text):
    result = run_script(tmp_path, BATCH_SCRIPT, *arguments, python=python)
    assert (result.returncode, text in result.stderr) == (status, True), result.stderr
