"""Kills, full disks, bad scans in a batch, limits and fuzzing."""

import json
import os
import resource
import shutil
import signal
from contextlib import suppress

import numpy as np
import pydicom
import pytest

import fault_injection
import pca_synth
from paths import FAST_SETTINGS
from pca_synth.cohort.discovery import find_cases
from pca_synth.cohort.names import Naming
from pca_synth.cohort.phantom import generate_phantom
from pca_synth.geometry.grid import Grid
from pca_synth.geometry.intensity import crop_to_patient
from pca_synth.geometry.volume import Volume
from pca_synth.inference.model_file import load_model
from pca_synth.inference.segmenter import Segmenter
from pca_synth.io.arrays import load_arrays, save_arrays
from pca_synth.io.dicom import rtstruct_reader
from pca_synth.project.project import Project
from support import assert_input_error, hash_files, read_rows


def test_kills_and_a_full_disk_leave_a_run_that_resumes_to_the_same_result(cohorts, tmp_path):
    def make_arguments(out):
        directories = cohorts / "contoured", "--population", cohorts / "population", "--test", cohorts / "test"
        options = "--structures", "Parotid_L,Parotid_R", "--steps", 30, "--settings", FAST_SETTINGS
        return ["run", *directories, *options, "--out", tmp_path / out]

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    assert not fault_injection.kill_during_stage("no such stage", make_arguments("whole"), 0)
    assert fault_injection.kill_during_stage("Registering", make_arguments("broken"), 0.05)
    with fault_injection.start_process(make_arguments("broken"), preexec_fn=limit_file_size) as full:
        output, errors = full.communicate()
    assert full.returncode == 1 and "Finished work is kept" in output and "Traceback" not in errors
    assert fault_injection.kill_during_stage("Training", make_arguments("broken"), 0.6)
    assert fault_injection.kill_during_stage("Training", make_arguments("broken"), 0.3, signal.SIGINT)
    assert not fault_injection.kill_during_stage("no such stage", make_arguments("broken"), 0)
    whole, broken = hash_files(tmp_path / "whole"), hash_files(tmp_path / "broken")
    results = [name for name in whole if name.endswith((".nrrd", "scores.csv", ".safetensors"))]
    assert len(results) > 30 and all(broken[name] == whole[name] for name in results)


@pytest.mark.parametrize("format", ["nifti", "seg.nrrd", "rtstruct", "dicom-seg"])
def test_a_truncated_output_file_is_never_published(cohorts, tmp_path, format):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    pca_synth.convert(cohorts / "test/phantom_10", tmp_path / "whole", format=format)
    largest = max(path.stat().st_size for path in (tmp_path / "whole").rglob("*") if path.is_file())
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest - 50, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            pca_synth.convert(cohorts / "test/phantom_10", tmp_path / "full", format=format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not hash_files(tmp_path / "full")


def test_old_partial_files_are_deleted_and_recent_ones_kept(project):
    old, young = project / "shapes/.partial-1-old", project / "shapes/.partial-2-young"
    old.touch(), young.touch(), os.utime(old, (0, 0))
    with Project(project).hold_lock():
        assert young.exists() and not old.exists()


def test_a_moved_project_trains_without_its_data(copied, tmp_path):
    pca_synth.learn(copied / "contoured", copied / "population", tmp_path / "project")
    shutil.rmtree(copied)
    assert pca_synth.train(shutil.move(tmp_path / "project", tmp_path / "elsewhere"), steps=6).validation.step == 5


@pytest.mark.parametrize("command", ["segment", "convert", "evaluate"])
def test_one_bad_case_in_a_batch_is_reported_and_the_rest_finish(trained, cohorts, copied, tmp_path, command):
    bad = copied / "contoured/phantom_01" / ("structures/Parotid_L.nii.gz" if command == "evaluate" else "image.nii.gz")
    bad.write_bytes(bad.read_bytes()[:-30])
    first = {"segment": [trained.model], "convert": [], "evaluate": [cohorts / "contoured"]}[command]
    message, out = (
        assert_input_error(command, *first, copied / "contoured", "--out", tmp_path / "out"),
        tmp_path / "out",
    )
    assert "1 of 4 cases failed (phantom_01), and the others are finished" in message and str(bad) in message
    done = (
        {row["case"] for row in read_rows(out / "scores.csv")}
        if command == "evaluate"
        else {path.name for path in out.iterdir() if path.is_dir()}
    )
    assert done == {"phantom_00", "phantom_02", "phantom_03"}


@pytest.mark.parametrize(("sizes", "step"), [("8 8 20000", 0.1), ("64 64 64", 1000), ("2048 2048 2048", 1)])
def test_a_header_past_a_limit_is_refused_unread(trained, tmp_path, sizes, step):
    space = f"space: LPS\nspace directions: ({step},0,0) (0,{step},0) (0,0,{step})"
    header = f"NRRD0004\ntype: short\ndimension: 3\nsizes: {sizes}\n{space}\nendian: little\nencoding: raw\n\n"
    (tmp_path / "scan.nrrd").write_text(header)
    assert "over the limit" in assert_input_error(
        "segment", trained.model, tmp_path / "scan.nrrd", "--out", tmp_path / "out"
    )


@pytest.fixture(scope="module")
def exports(cohorts, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    for format in ("rtstruct", "dicom-seg", "seg.nrrd"):
        pca_synth.convert(cohorts / "test/phantom_10", directory / format, format=format)
    return directory


@pytest.mark.parametrize("limit", ["MAX_CONTOUR_POINTS", "MAX_OUTLINE_VOXELS"])
def test_a_contour_over_a_size_limit_is_refused(exports, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(rtstruct_reader, limit, 10)
    assert "over the limit of 10" in assert_input_error("convert", exports / "rtstruct", "--out", tmp_path)


def test_a_frame_with_an_invalid_position_is_refused(exports, tmp_path):
    path = shutil.copytree(exports / "dicom-seg", tmp_path / "case") / "phantom_10/seg.dcm"
    dataset = pydicom.dcmread(path)
    dataset.PerFrameFunctionalGroupsSequence[0].PlanePositionSequence[0].ImagePositionPatient[2] = "-1e300"
    dataset.save_as(path)
    assert "position or pixel spacing is impossible" in assert_input_error(
        "convert", tmp_path / "case", "--out", tmp_path / "out"
    )


def test_a_segmentation_that_claims_too_many_frames_is_refused(exports, tmp_path):
    path = shutil.copytree(exports / "dicom-seg", tmp_path / "case") / "phantom_10/seg.dcm"
    dataset = pydicom.dcmread(path)
    dataset.NumberOfFrames = 2_000_000_000
    dataset.save_as(path)
    assert "over the limit" in assert_input_error("convert", tmp_path / "case", "--out", tmp_path / "out")


def mutate_bytes(content, rng, end):
    """A few bytes before `end` changed, mostly digits into what numbers are made of."""
    data = bytearray(content)
    digits = [n for n in range(end) if chr(data[n]).isdigit()]
    for _ in range(rng.integers(1, 5)):
        if rng.random() < 0.6:
            data[digits[rng.integers(len(digits))]] = rng.choice(list(b"0123456789-e. \\"))
        else:
            data[rng.integers(end)] = rng.integers(256)
    return data


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("format", "name"), [("rtstruct", "rtstruct.dcm"), ("dicom-seg", "seg.dcm"), ("seg.nrrd", "phantom_10.seg.nrrd")]
)
def test_fuzzed_contour_files_give_contours_or_a_clear_error(exports, tmp_path, format, name):
    directory = shutil.copytree(exports / format / "phantom_10", tmp_path / "case")
    (case,), content, rng = find_cases(directory), (directory / name).read_bytes(), np.random.default_rng(0)
    ends = {
        "rtstruct": len(content),
        "dicom-seg": content.rfind(b"\xe0\x7f\x10\x00"),
        "seg.nrrd": content.find(b"\n\n"),
    }
    refused, rounds = 0, int(os.environ.get("PCASYNTH_FUZZ_ROUNDS", 40))
    for _ in range(rounds):
        (directory / name).write_bytes(mutate_bytes(content, rng, ends[format]))
        try:
            case.read_contours(Naming(), strict=False)
        except pca_synth.InputError as error:
            assert name in str(error)
            refused += 1
    assert 0 < refused < rounds


EDGE_VALUES = [None, -1, 0, 1, 7, 10**6, 10**30, 1e-30, 1e308, float("nan"), "", "x", [], [0], [[]], {}, True]


def list_json_locations(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        if key != "settings":
            yield node, key
            yield from list_json_locations(node[key])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_fuzzed_model_metadata_gives_a_working_model_or_a_clear_error(trained, tmp_path):
    (weights, record), rng, path = load_arrays(trained.model, ""), np.random.default_rng(0), tmp_path / "model"
    scan, loaded, rounds = generate_phantom(20, 8.0)[0], 0, int(os.environ.get("PCASYNTH_FUZZ_ROUNDS", 40))
    for _ in range(rounds):
        changed = json.loads(json.dumps(record))
        locations = list(list_json_locations(changed))
        node, key = locations[rng.integers(len(locations))]
        node[key] = EDGE_VALUES[rng.integers(len(EDGE_VALUES))]
        save_arrays(path, weights, changed)
        with suppress(pca_synth.InputError):
            model = load_model(path)
            contours, reviews = Segmenter(model.card, model.networks, "cpu").segment(scan)
            assert len(contours) == len(reviews) == 6
            loaded += 1
    assert 0 < loaded < rounds / 2


def test_crop_to_patient_excludes_the_couch():
    scan, _ = generate_phantom(0, 2.0)
    wide = Grid.from_shape((scan.grid.shape[0], 250, 250), 2.0, scan.grid.bounds.mean(axis=0))
    bare = scan.resample_to_grid(wide, fill=-1000)
    with_couch = Volume(bare.array.copy(), wide)
    with_couch.array[:, [200, 201, 225, 226], 10:240] = with_couch.array[:, 200:227, [10, 239]] = 300
    assert np.array_equal(*(crop_to_patient(each, "CT").grid.bounds for each in (bare, with_couch)))
    assert np.count_nonzero(crop_to_patient(bare, "CT").array > -500) == np.count_nonzero(bare.array > -500)
