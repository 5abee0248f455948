import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import pca_synth
import tiny_cases
from paths import DATA, FAST_SETTINGS, skip_or_fail
from pca_synth.inference.distribution_classifier import TransformClassifier
from pca_synth.pipeline import pairs
from pca_synth.pipeline.phantoms import SMALL_PHANTOMS, write_phantom_cohorts
from support import copy_project


@pytest.fixture(scope="session", autouse=True)
def fit_uncached_classifier():
    """Caches all other fits: most trainings have the same scans, whose classifier takes as long as their network."""
    fit_classifier, classifiers = TransformClassifier.from_thumbnails, {}

    def get_classifier(thumbnails, *options):
        key = (*((each.array.shape, each.array.tobytes(), each.grid.axes.tobytes()) for each in thumbnails), *options)
        if key not in classifiers:
            classifiers[key] = fit_classifier(thumbnails, *options)
        return classifiers[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransformClassifier, "from_thumbnails", get_classifier)
        yield fit_classifier


@pytest.fixture(autouse=True)
def require_unchanged_thread_count():
    """A changed count would alter later tests' rounding, and make them many times as slow on a busy machine."""
    thread_count = torch.get_num_threads()
    yield
    assert torch.get_num_threads() == thread_count


@pytest.fixture(scope="session")
def data():
    """The public test data, which are not part of the repository."""
    if not DATA.is_dir():
        skip_or_fail(f"no test data in {DATA}; set PCASYNTH_TEST_DATA")
    return DATA


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """One directory for all of pytest's workers. `PCASYNTH_TEST_CACHE` names one that outlasts the run."""
    base = tmp_path_factory.getbasetemp()
    return Path(os.environ.get("PCASYNTH_TEST_CACHE") or (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base))


@pytest.fixture(scope="session")
def cohorts(shared_directory):
    """Small phantom cohorts, shared by many tests: copy them before changing anything."""
    write_phantom_cohorts(shared_directory / "phantoms", *SMALL_PHANTOMS)
    return shared_directory / "phantoms"


@pytest.fixture(scope="session")
def trained(cohorts, shared_directory, tmp_path_factory):
    """The result of a run that is just long enough to find every structure. Only one worker trains it."""

    def run_in(directory):
        paths = {"population": cohorts / "population", "test": cohorts / "test", "out": directory}
        return pca_synth.run(cohorts / "contoured", steps=140, settings=FAST_SETTINGS, **paths)

    shared_project, own_project = shared_directory / "trained", tmp_path_factory.mktemp("project")
    with FileLock(shared_directory / "trained.lock"):
        if not (shared_project / "report.html").exists():
            run_in(shared_project)
    return run_in(shutil.copytree(shared_project, own_project, dirs_exist_ok=True))


@pytest.fixture
def events():
    received = []
    with pca_synth.listen(received.append):
        yield received


@pytest.fixture
def copied(cohorts, tmp_path):
    return shutil.copytree(cohorts, tmp_path / "data")


@pytest.fixture
def project(trained, tmp_path):
    return shutil.copytree(trained.project, tmp_path / "moved project")


@pytest.fixture
def registrations(monkeypatch):
    """Grows by one with each registration."""
    calls, original = [], pairs.register_pair
    monkeypatch.setattr(pairs, "register_pair", lambda *arguments: calls.append(1) or original(*arguments))
    return calls


@pytest.fixture
def tiny(tmp_path):
    """A directory with the tiny cohorts."""
    return tiny_cases.write_cohorts(tmp_path / "tiny")


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A run on the tiny cohorts, which are beside its project. Copy the project before changing it."""
    return tiny_cases.run_project(tiny_cases.write_cohorts(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def tiny_project(tiny_run, tiny):
    """A copy of that project, whose sources are this test's own cohorts."""
    return copy_project(tiny_run.project, tiny)
