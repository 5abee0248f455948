"""The logic classes, on real MRML and with the real engine as a child process."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import qt
import SimpleITK as sitk
import slicer
import vtk
from safetensors import safe_open
from scene_helpers import (
    compute_dice,
    create_segmentation,
    get_segment_mask,
    get_table_rows,
    load_case,
    load_volume,
    read_mask,
    run_cli,
)
from scipy import ndimage
from scipy.spatial.transform import Rotation

from panel_driver import PanelDriver, wait_until
from paths import ENGINE_PYTHON, FAST_SETTINGS
from pca_synth.jobs import JobDirectory
from pca_synth.operations.slicer_bridge import DescribeEngine
from PCASynth import PCASynthLogic
from PCASynthLib import process, scene
from PCASynthLib.process import EngineError, Process
from PCASynthLib.task import Task
from PCASynthSegment import PCASynthSegmentLogic
from PCASynthTrain import PCASynthTrainLogic
from slicer_backend import get_startup_environment, run_script
from waiting import is_alive

STRUCTURES = ["Parotid_L", "Parotid_R", "Bone_Mandible"]
OBLIQUITY_DEGREES = {"LPS": 0, "RAS": 0, "SAR": 12, "RPI": -9}


def create_linear_transform(linear, shift=(30, -70, 15)):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = linear, shift
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    slicer.util.updateTransformMatrixFromArray(node, matrix)
    return node


def get_segment_centre(segmentation, name):
    return np.array(segmentation.GetSegmentCenterRAS(segmentation.GetSegmentation().GetSegmentIdBySegmentName(name)))


def test_pipeline_on_scene_nodes_gives_results_that_round_trip_through_mrb(phantoms, tmp_path):
    contoured = [load_case(directory) for directory in sorted((phantoms / "contoured").iterdir())]
    population = [
        load_volume(directory / "image.nii.gz", "same name")
        for directory in sorted((phantoms / "population").iterdir())
    ]
    nodes = slicer.mrmlScene.GetNumberOfNodes()
    description = PCASynthLogic().learn(contoured, population, tmp_path / "project")
    assert (len(description["templates"]), len(description["pairs"])) == (4, 24)
    assert slicer.mrmlScene.GetNumberOfNodes() == nodes
    model = PCASynthTrainLogic().train(tmp_path / "project", steps=90, settings=FAST_SETTINGS)["model"]

    logic, (volume, reference) = PCASynthSegmentLogic(), load_case(phantoms / "test/phantom_10")
    result = logic.segment(model, volume)
    rows, left = get_table_rows(logic.score(result, reference)), get_segment_mask(result, "Parotid_L", volume)
    assert [row["Structure"] for row in rows] == ["Parotid_L", "Parotid_R", "Mean"]
    assert float(rows[0]["Dice"]) == pytest.approx(
        compute_dice(left, get_segment_mask(reference, "Parotid_L", volume)), abs=1e-3
    )
    assert float(rows[2]["Dice"]) > 0.7 and 0 < float(rows[2]["HD95, mm"]) < 11
    assert [row["Why"] for row in get_table_rows(logic.reviewTable)] == [row["Needs review"] for row in rows[:2]]
    assert result.GetClosedSurfaceInternalRepresentation("Segment_1").GetNumberOfPolys() > 100

    assert slicer.mrmlScene.WriteToMRB(str(tmp_path / "scene.mrb"))
    slicer.mrmlScene.Clear(False)
    assert slicer.mrmlScene.ReadFromMRB(str(tmp_path / "scene.mrb"), True)
    result = slicer.util.getNode("phantom_10 PCASynth")
    assert np.array_equal(get_segment_mask(result, "Parotid_L", scene.getReferenceVolume(result)), left)
    assert get_table_rows(logic.getParameterNode().GetNodeReference("DiceTable")) == rows
    model_id = logic.describeModel(model)["model_id"]
    assert result.GetAttribute("PCASynth.ModelID") == model_id and {row["Model"] for row in rows} == {model_id}
    segment = result.GetSegmentation().GetSegment("Segment_1")
    assert "Parotid gland~SCT^7771000^Left" in segment.GetTerminology()
    assert segment.GetColor() == pytest.approx((0.24, 0.55, 0.99), abs=0.01)
    assert PCASynthTrainLogic().chart.GetNthPlotSeriesNode(0).GetTableNode().GetNumberOfRows() == 40


def read_reoriented(path, orientation):
    image, degrees = sitk.DICOMOrient(sitk.ReadImage(path), orientation), OBLIQUITY_DEGREES[orientation]
    rotation = Rotation.from_euler("xz", (degrees / 2, degrees), degrees=True).as_matrix()
    image.SetDirection((rotation @ np.reshape(image.GetDirection(), (3, 3))).ravel().tolist())
    return image


@pytest.fixture(scope="module")
def reoriented(project, phantoms, tmp_path_factory):
    """One scan in each orientation under `scans`, and the command line's contours of them under `out`."""
    directory = tmp_path_factory.mktemp("reoriented")
    (directory / "scans").mkdir()
    for orientation in OBLIQUITY_DEGREES:
        image = read_reoriented(phantoms / "test/phantom_11/image.nii.gz", orientation)
        sitk.WriteImage(image, directory / f"scans/{orientation}.nrrd")
    run_cli("segment", project, directory / "scans", "--out", directory / "out", "--format", "nifti")
    return directory


@pytest.mark.parametrize(
    ("orientation", "parent"),
    [("LPS", None), ("RAS", None), ("SAR", None), ("RPI", (10, 5, -20)), ("LPS", (0, 0, 180))],
)
def test_segmentation_node_matches_cli_output_and_preserves_laterality(
    project, phantoms, reoriented, orientation, parent
):
    scan_path = reoriented / f"scans/{orientation}.nrrd"
    is_left_handed = np.linalg.det(np.reshape(sitk.ReadImage(scan_path).GetDirection(), (3, 3))) < 0
    volume, rotation = load_volume(scan_path), Rotation.from_euler("xyz", parent or (0, 0, 0), degrees=True)
    if parent:
        volume.SetAndObserveTransformNodeID(create_linear_transform(rotation.as_matrix()).GetID())
    task = PCASynthSegmentLogic().segment(project, volume, wait=False)
    result = task.wait()

    # Segment Editor would resample a labelmap whose indices are not the volume's.
    labelmap = result.GetBinaryLabelmapInternalRepresentation("Segment_1")
    assert labelmap.GetOrigin() == pytest.approx(volume.GetOrigin(), abs=1e-4)
    for name in STRUCTURES:
        actual = get_segment_mask(result, name, volume)
        # Slicer reverses the slices of a left-handed file as it loads it.
        actual = actual[::-1] if is_left_handed else actual
        assert np.array_equal(actual, read_mask(reoriented / f"out/{orientation}/structures/{name}.nii.gz"))
        reference = read_reoriented(phantoms / f"test/phantom_11/structures/{name}.nii.gz", orientation)
        assert compute_dice(actual, sitk.GetArrayFromImage(reference) > 0) > 0.7
    right_to_left = rotation.inv().apply(
        get_segment_centre(result, "Parotid_L") - get_segment_centre(result, "Parotid_R")
    )
    assert right_to_left[0] < -80
    assert bool(task.warnings) == (parent == (0, 0, 180))


def test_segment_rejects_volume_under_mirroring_transform(project, phantoms):
    volume = load_volume(phantoms / "test/phantom_10/image.nii.gz")
    volume.SetAndObserveTransformNodeID(create_linear_transform(np.diag([-1, 1, 1])).GetID())
    with pytest.raises(EngineError, match="left and right are ambiguous"):
        PCASynthSegmentLogic().segment(project, volume)


def test_score_matches_segments_by_name_regardless_of_order_spelling_and_transform(phantoms):
    volume, ground_truth = load_case(phantoms / "test/phantom_10")
    left, right = (get_segment_mask(ground_truth, name, volume) for name in STRUCTURES[:2])
    reference = create_segmentation(
        volume, {"PTV": left | right, "Rt Parotid": right, "=1+1": left, "parotid-lt": np.roll(left, 2, axis=0)}
    )
    result = create_segmentation(volume, {"Parotid_L": left, "Parotid_R": right, "=1+1": np.zeros_like(left)})
    transform = create_linear_transform(Rotation.from_euler("z", 20, degrees=True).as_matrix())
    for node in (volume, result, reference):
        node.SetAndObserveTransformNodeID(transform.GetID())
    reference.HardenTransform()
    scores = {
        row["Structure"]: float(row["Dice"]) for row in get_table_rows(PCASynthSegmentLogic().score(result, reference))
    }
    expected = {"Parotid_L": compute_dice(left, np.roll(left, 2, axis=0)), "Parotid_R": 1, "'=1+1": 0}
    assert scores == pytest.approx(expected | {"Mean": np.mean(list(expected.values()))}, abs=1e-3)


def test_score_accepts_closed_surface_reference(phantoms):
    _, ground_truth = load_case(phantoms / "test/phantom_10")
    # Smoothing would shrink an organ that is only a few voxels wide.
    ground_truth.GetSegmentation().SetConversionParameter("Smoothing factor", "0")
    ground_truth.CreateClosedSurfaceRepresentation()
    surfaces = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    surfaces.SetSourceRepresentationToClosedSurface()
    segment_id = ground_truth.GetSegmentation().GetSegmentIdBySegmentName("Parotid_L")
    surfaces.AddSegmentFromClosedSurfaceRepresentation(
        ground_truth.GetClosedSurfaceInternalRepresentation(segment_id), "Parotid_L"
    )
    assert float(get_table_rows(PCASynthSegmentLogic().score(ground_truth, surfaces))[0]["Dice"]) > 0.9
    assert surfaces.GetSegmentation().GetSourceRepresentationName() == "Closed surface"


@pytest.fixture(scope="module")
def dicom_export(phantoms, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    run_cli("convert", phantoms / "test/phantom_10", "--out", directory, "--format", "rtstruct")
    return directory


@pytest.mark.parametrize("loaded_by", ["loadResult", "DICOM module", "DICOM module, then moved"])
def test_exported_rtstruct_references_source_series(project, phantoms, dicom_export, tmp_path, monkeypatch, loaded_by):
    files, logic = sorted((dicom_export / "phantom_10/dicom").iterdir()), PCASynthSegmentLogic()
    if loaded_by == "loadResult":
        directories = logic.segmentFolder(project, dicom_export, tmp_path / "contours", "dicom-seg")
        volume, result = logic.loadResult(dicom_export, "phantom_10", directories["phantom_10"])
    else:
        by_uid = {pydicom.dcmread(file).SOPInstanceUID: str(file) for file in files}
        monkeypatch.setattr(
            slicer, "dicomDatabase", SimpleNamespace(isOpen=True, fileForInstance=by_uid.get), raising=False
        )
        volume, result = load_case(phantoms / "test/phantom_10")
        volume.SetAttribute("DICOM.instanceUIDs", " ".join(by_uid))
    expected, is_moved = get_segment_mask(result, "Parotid_L", volume), loaded_by.endswith("moved")
    for node in (volume, result) if is_moved else ():
        node.SetAndObserveTransformNodeID(create_linear_transform(np.eye(3), (6, 0, 0)).GetID())
        node.HardenTransform()
    task = logic.export(result, tmp_path / "out", wait=False)
    directory = Path(task.wait())

    same_frame = (
        pydicom.dcmread(directory / "rtstruct.dcm").FrameOfReferenceUID == pydicom.dcmread(files[0]).FrameOfReferenceUID
    )
    assert (same_frame, bool(task.warnings)) == (not is_moved, is_moved)
    if not is_moved:
        shutil.copytree(files[0].parent, directory / "dicom")
    run_cli("convert", directory, "--out", tmp_path / "back")
    assert np.array_equal(read_mask(next((tmp_path / "back").glob("*/structures/Parotid_L.nii.gz"))), expected)


def test_added_case_trains_and_empty_model_does_not_become_current(application, project, phantoms, tmp_path):
    project, logic = shutil.copytree(project, tmp_path / "project"), PCASynthSegmentLogic()
    volume, corrected = load_case(phantoms / "test/phantom_10")
    assert logic.addToContoured(corrected, project) == logic.addToContoured(corrected, project)
    swapped = create_segmentation(volume, {"Parotid_L": get_segment_mask(corrected, "Parotid_R", volume)})
    with pytest.raises(EngineError, match="swapped") as raised:
        logic.addToContoured(swapped, project)
    assert slicer.app.temporaryPath not in str(raised.value)
    current_id = logic.describeModel(project)["model_id"]
    result = PCASynthTrainLogic().train(project, steps=2, from_scratch=True)
    card = logic.describeModel(result["model"])
    assert card["cases"] == len(PCASynthLogic().describeProject(project)["templates"]) == 5
    assert len(list((phantoms / "contoured").iterdir())) == 4

    assert not result["is_current"] and card["model_id"] != current_id
    qt.QSettings().setValue("PCASynth/LastProject", str(project))
    driver = PanelDriver(application, "PCASynthTrain")
    driver.wait_for_task()
    assert "still offers the earlier model" in driver.get_text() and f"{current_id} stays current" in driver.get_text()
    driver = PanelDriver(application, "PCASynthSegment")
    driver.wait_for_task()
    assert driver.get_text("modelCard").startswith(f"Model {current_id}:")


def test_learn_keeps_earlier_scene_cases(phantoms, tmp_path):
    project, logic = tmp_path / "project", PCASynthLogic()
    first, second, third = sorted((phantoms / "contoured").iterdir())[:3]
    # Where earlier versions of the module wrote scene cases.
    legacy_directory = project / ".scene/contoured"
    shutil.copytree(first, legacy_directory / first.name)

    def read_legacy_files():
        return {path: path.read_bytes() for path in (project / ".scene").rglob("*") if path.is_file()}

    legacy_files, structures = read_legacy_files(), ["Parotid_L"]
    for cohort in (legacy_directory, [load_case(second)], [load_case(third)]):
        description = logic.learn(cohort, phantoms / "population", project, structures)
    assert [template["name"] for template in description["templates"]] == [first.name, second.name, third.name]
    assert read_legacy_files() == legacy_files


def test_registration_grid_transform_matches_engine_warp(project):
    nodes = PCASynthLogic().reviewRegistration(project, "phantom_00", "phantom_09")
    nodes["scan"].SetAndObserveTransformNodeID(nodes["transform"].GetID())
    to_scan, to_world, to_index = vtk.vtkGeneralTransform(), vtk.vtkMatrix4x4(), vtk.vtkMatrix4x4()
    nodes["transform"].GetTransformFromWorld(to_scan)
    nodes["template"].GetIJKToRASMatrix(to_world)
    nodes["scan"].GetRASToIJKMatrix(to_index)
    mandible = get_segment_mask(nodes["contours"], "Bone_Mandible", nodes["template"])
    sample_indices = np.argwhere(mandible)[::5] + np.array([0, 1, 1])
    mapped_indices = [
        to_index.MultiplyPoint((*to_scan.TransformPoint(to_world.MultiplyPoint((*index[::-1], 1))[:3]), 1))[2::-1]
        for index in sample_indices
    ]
    actual = ndimage.map_coordinates(
        slicer.util.arrayFromVolume(nodes["scan"]).astype(float), np.transpose(mapped_indices), order=1
    )
    assert np.corrcoef(actual, slicer.util.arrayFromVolume(nodes["warped"])[tuple(sample_indices.T)])[0, 1] > 0.99


def test_mode_transform_matches_shape_model_displacement(project):
    view = PCASynthLogic().showModes(project, "phantom_00")
    key = json.loads((project / "project.json").read_text())["learnt"]["templates"][0]["shape_key"]
    (shape_path,) = (project / "shapes").glob(f"{key}.*")
    with safe_open(shape_path, "np") as file:
        field = file.get_tensor("mean") + 2.5 * file.get_tensor("modes")[1]
        matrix = np.array(json.loads(file.metadata()["pcasynth"])["grid"]["index_to_world"])
    view.move(2, 2.5)
    to_world = vtk.vtkGeneralTransform()
    view.segmentation.GetParentTransformNode().GetTransformToWorld(to_world)
    displacement_norms, errors = [], []
    for index in np.random.default_rng(0).integers(5, np.array(field.shape[1:]) - 5, (20, 3)):
        start, displacement = (matrix @ (*index, 1))[:3] * (-1, -1, 1), field[(slice(None), *index)] * (-1, -1, 1)
        errors.append(np.linalg.norm(to_world.TransformPoint(start) - (start + displacement)))
        displacement_norms.append(np.linalg.norm(displacement))
    # The inverse is known only at the field's nodes, which are 10 mm apart here.
    assert np.mean(errors) < 0.15 * np.mean(displacement_norms) and max(errors) < 2.5
    assert max(displacement_norms) > 2 and view.volume.GetParentTransformNode() is view.transform


def test_engine_error_contains_cause_and_remedy(project, phantoms, tmp_path):
    (tmp_path / "model.safetensors").write_text("not a model")
    with pytest.raises(EngineError, match=r"model\.safetensors is truncated.*Give the") as raised:
        PCASynthSegmentLogic().segmentFolder(tmp_path, phantoms / "test", tmp_path / "out")
    assert raised.value.status == 2
    with pytest.raises(EngineError, match=r"lacks a library.*Set the engine up"):
        PCASynthLogic().engine.useExisting(_create_empty_environment(tmp_path))
    assert PCASynthLogic().engine.python == ENGINE_PYTHON


def _create_empty_environment(directory):
    command = [ENGINE_PYTHON, "-m", "venv", "--without-pip", directory / "bare"]
    subprocess.run(command, env=get_startup_environment(), check=True)
    return directory / "bare"


def test_running_task_does_not_block_event_loop(project, phantoms, tmp_path):
    task, timer_samples = PCASynthSegmentLogic().segmentFolder(project, phantoms / "test", tmp_path, wait=False), []
    timer = qt.QTimer()
    timer.timeout.connect(lambda: timer_samples.append(task.progress))
    timer.start(20)
    assert task.state == "running"
    wait_until(lambda: task.state == "done")
    timer.stop()
    assert len(task.result) == 2 and len(timer_samples) > 20
    assert "Segmenting" in {event.message for event in timer_samples if event}


def test_cancel_kills_unresponsive_process_tree(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "CANCEL_TIMEOUT_SECONDS", 0.2)
    job = JobDirectory(tmp_path)
    job.write_request(DescribeEngine())
    code = (
        "import subprocess, sys; child = subprocess.Popen(['sleep', '600']); print(child.pid, flush=True); child.wait()"
    )

    def start_process():
        yield Process(job).start([ENGINE_PYTHON, "-c", code], {"PATH": "/usr/bin:/bin"})

    task = Task(start_process())
    wait_until(lambda: job.read_log_tail().isdigit())
    pids = int(job.heartbeat.read_text()), int(job.read_log_tail())
    assert all(map(is_alive, pids))
    task.cancel()
    wait_until(lambda: task.state == "cancelled" and not any(map(is_alive, pids)), 10)


def test_closing_scene_cancels_pending_task(project, phantoms):
    task = PCASynthSegmentLogic().segment(project, load_volume(phantoms / "test/phantom_10/image.nii.gz"), wait=False)
    wait_until(lambda: task._process)
    pid = task._process._child.pid
    slicer.mrmlScene.Clear(False)
    assert task.state == "cancelled" and not is_alive(pid)
    assert not slicer.util.getNodesByClass("vtkMRMLSegmentationNode")


def test_training_persists_after_slicer_exit_and_resumes_after_cancel(project, tmp_path):
    project, logic = shutil.copytree(project, tmp_path / "project"), PCASynthTrainLogic()
    (tmp_path / "start.py").write_text(
        f"from PCASynthTrain import PCASynthTrainLogic as Logic\nLogic().train({str(project)!r}, steps=40, wait=False)"
        "\nimport slicer; slicer.util.exit()"
    )
    assert run_script(tmp_path, "start.py").returncode == 0
    assert logic.isTraining(project)
    with pytest.raises(EngineError, match="already training"):
        logic.train(project)

    task = logic.follow(project, wait=False)
    wait_until(lambda: logic.chart)
    pid = int((project / ".job/heartbeat").read_text())
    task.cancel()
    wait_until(lambda: task.state == "cancelled" and not is_alive(pid), 20)
    assert not logic.isTraining(project)

    notes, task = [], logic.train(project, wait=False)
    task.observe(lambda _, event: event and notes.append(event.message))
    assert task.wait()["steps"] == 40
    assert any(note.startswith("Resuming after step") for note in notes)
    assert logic.chart.GetNthPlotSeriesNode(1).GetTableNode().GetNumberOfRows() == 40
    assert logic.follow(project) == task.result


def test_killed_training_raises_engine_error(project, tmp_path):
    project, logic = shutil.copytree(project, tmp_path / "project"), PCASynthTrainLogic()
    task = logic.train(project, minutes=5, wait=False)
    time.sleep(0.5)
    process.killProcessTree(int((project / ".job/heartbeat").read_text()))
    with pytest.raises(EngineError, match=r"stopped unexpectedly.*start again"):
        task.wait()
    assert not logic.isTraining(project)


@pytest.mark.parametrize("module", ["PCASynth", "PCASynthTrain", "PCASynthSegment"])
def test_module_self_test_passes_and_restores_scene(phantoms, module):
    user_volume = load_volume(phantoms / "test/phantom_10/image.nii.gz")
    getattr(sys.modules[module], f"{module}Test")().runTest()
    assert slicer.util.getNodesByClass("vtkMRMLVolumeNode") == [user_volume]
    assert not slicer.util.getNodesByClass("vtkMRMLSegmentationNode")


def test_phantom_is_registered_as_sample_data(application):
    (download,) = application.sample_data
    volume, contours = download(None)
    assert get_segment_mask(contours, "Glnd_Submand_L", volume).any()
