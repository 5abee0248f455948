"""The contouring loop, propagation and the DICOM database, through the panels."""

import gc
import re
import shutil
import subprocess
import weakref
import zipfile

import numpy as np
import pydicom
import pytest
import slicer
from scene_helpers import (
    compute_dice,
    create_segmentation,
    get_segment_mask,
    get_table_rows,
    import_files,
    load_case,
    load_volume,
    read_database_headers,
    read_mask,
    run_cli,
)

import tiny_cases
from panel_driver import PanelDriver, wait_until
from paths import ENGINE_PYTHON, FAST_SETTINGS, ROOT
from pca_synth.jobs import JobDirectory
from PCASynthLib import batch, engine, scene, views
from PCASynthLib.process import EngineError, Process
from PCASynthLib.task import Task
from PCASynthSegment import PCASynthSegmentLogic
from slicer_backend import get_startup_environment

PAROTIDS = ("Parotid_L", "Parotid_R")


def draw_contours(case, phantoms):
    for name in PAROTIDS:
        mask = read_mask(phantoms / "contoured" / case.name / f"structures/{name}.nii.gz").astype(np.uint8)
        segment_id = case.segmentation.GetSegmentation().GetSegmentIdBySegmentName(name)
        slicer.util.updateSegmentBinaryLabelmapFromArray(mask, case.segmentation, segment_id, case.volume)


def test_the_loop_leads_from_no_contours_to_an_rtstruct(application, phantoms, tmp_path):
    scans = shutil.copytree(phantoms / "contoured", tmp_path / "scans", ignore=shutil.ignore_patterns("structures"))
    driver = PanelDriver(application, "PCASynthTrain")
    fields = {"Project": tmp_path / "project", "Settings": FAST_SETTINGS, "LoopScans": scans, "LoopCount": 2}
    for name, text in (fields | {"LoopStructures": "Parotid_L, Parotid_R", "Minutes": "0.1"}).items():
        driver.enter_text(name, text)
    driver.click_button("Suggest scans")
    assert [text.partition(": ")[2][:11] for text in driver.list_items("suggestions")] == ["Its anatomy"] * 2
    driver.click_button("Open next")
    loop, editor = driver.panel.loopSection.loop, driver.find_widget("editor")
    first = loop.current
    assert editor.segmentationNode() is first.segmentation and editor.sourceVolumeNode() is first.volume

    wait_until(lambda: not Task.runningTasks)
    assert slicer.mrmlScene.WriteToMRB(str(tmp_path / "scene.mrb"))
    with zipfile.ZipFile(tmp_path / "scene.mrb") as bundle:
        texts = [
            *bundle.namelist(),
            *(bundle.read(name).decode() for name in bundle.namelist() if name.endswith("mrml")),
        ]
    assert set(re.findall(r"phantom_\d+", " ".join(texts))) == {first.name}
    driver.click_button("Accept and next")
    assert "no contours yet" in driver.get_text()
    assert loop.current is first and editor.segmentationNode() is first.segmentation
    for _ in range(2):
        draw_contours(loop.current, phantoms)
        driver.click_button("Accept and next")
    assert driver.get_text().startswith("All suggested scans are in the project") and not driver.list_items(
        "suggestions"
    )
    assert not slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")

    # By steps, so that the model does not depend on the machine's speed.
    driver.panel.logic.train(tmp_path / "project", steps=50, settings=FAST_SETTINGS)
    driver.enter_text("LoopCount", 1)
    driver.click_button("Suggest scans")
    assert "estimated Dice" in driver.list_items("suggestions")[0]
    driver.click_button("Open next")
    case = driver.panel.loopSection.loop.current
    truth = read_mask(phantoms / "contoured" / case.name / "structures/Parotid_L.nii.gz")
    assert compute_dice(get_segment_mask(case.segmentation, "Parotid_L", case.volume), truth) > 0.4
    draw_contours(case, phantoms)
    driver.click_button("Accept and next")
    driver.click_button("Train")
    assert "Validation Dice" in driver.get_text("summary") and "Note: " in driver.get_text("log")
    driver.click_button("Show project")
    newest, oldest = get_table_rows(driver.find_widget("ModelTable").mrmlTableNode())
    assert (newest["Contoured cases"], oldest["Contoured cases"], newest["Fine-tuned from"]) == (
        "3",
        "2",
        oldest["Model"],
    )
    driver.click_button("Remove case")
    assert driver.get_text() == "The project has 3 cases and 2 models."

    views.showVolume(load_volume(phantoms / "test/phantom_10/image.nii.gz"))
    driver = PanelDriver(application, "PCASynthSegment")
    driver.wait_for_task()
    driver.toggle_check_box("AllowOutOfDistribution")
    driver.click_button("Segment")
    driver.enter_text("ExportFolder", tmp_path / "export")
    driver.click_button("Export")
    rois = pydicom.dcmread(tmp_path / "export/scan/rtstruct.dcm").StructureSetROISequence
    assert {roi.ROIName for roi in rois} == set(PAROTIDS)


def test_the_train_panel_follows_a_project_that_was_opened_since_the_last_visit(application, project, tmp_path):
    PanelDriver(application, "PCASynthTrain").enter_text("Project", tmp_path)
    PanelDriver(application, "PCASynth")
    assert PanelDriver(application, "PCASynthTrain").get_text("Project") == str(tmp_path)
    PanelDriver(application, "PCASynth").panel.saveLastProject(str(project))
    assert PanelDriver(application, "PCASynthTrain").get_text("Project") == str(project)


def test_propagation_gives_a_segmentation_a_transform_and_a_report(application, phantoms, tmp_path):
    planning, contours = load_case(phantoms / "test/phantom_10")
    later = load_volume(phantoms / "test/phantom_10/image.nii.gz", "later")
    shift = np.array([8.0, -12.0, 4.0])
    later.SetOrigin(*(later.GetOrigin() + shift))
    driver = PanelDriver(application, "PCASynth")
    for name, node in {"PlanningVolume": planning, "PlanningContours": contours, "NewVolume": later}.items():
        driver.select_option(name, node.GetName())
    driver.enter_text("ReportFolder", tmp_path)
    driver.click_button("Propagate")
    result = slicer.util.getNode("later propagated")
    for name in PAROTIDS:
        assert compute_dice(get_segment_mask(result, name, later), get_segment_mask(contours, name, planning)) > 0.98
    transform = slicer.util.getNode("phantom_10 to later").GetTransformToParent()
    assert transform.TransformPoint((0, 0, 0)) == pytest.approx(shift, abs=0.3)
    driver.click_button("Open QA report")
    assert "Jacobian" in application.opened_paths[-1].read_text("utf-8")


@pytest.fixture
def database(application, phantoms, tmp_path):
    """Two patients, each with a series and a structure set."""
    run_cli("convert", phantoms / "test", "--out", tmp_path / "export", "--format", "rtstruct")
    application.open_database(tmp_path / "database")
    import_files(sorted((tmp_path / "export").glob("*/**/*.dcm")))


def load_from_database(phantoms, name):
    """As the DICOM module would: named after its series, and under its study."""
    volume, hierarchy = (
        load_volume(phantoms / "test" / name / "image.nii.gz", "2: CT"),
        slicer.mrmlScene.GetSubjectHierarchyNode(),
    )
    volume.SetName("2: CT")
    uids = [each.SOPInstanceUID for each in read_database_headers() if (each.PatientID, each.Modality) == (name, "CT")]
    volume.SetAttribute("DICOM.instanceUIDs", " ".join(uids))
    study = hierarchy.CreateStudyItem(hierarchy.CreateSubjectItem(hierarchy.GetSceneItemID(), name), "study")
    hierarchy.SetItemParent(hierarchy.GetItemByDataNode(volume) or hierarchy.CreateItem(study, volume), study)
    return volume, study


def test_a_cohort_comes_from_the_database_and_a_distorted_series_goes_back_to_its_study(
    application, database, project, phantoms, tmp_path
):
    driver = PanelDriver(application, "PCASynth")
    driver.click_button("List series")
    for text in driver.list_items("databaseSeries"):
        driver.toggle_item("databaseSeries", text)
    driver.enter_text("DatabaseFolder", tmp_path / "copies")
    driver.click_button("Use as contoured")
    driver.click_button("Check cases")
    assert driver.get_text() == "2 cases, 0 with problems." and "Parotid_L" in driver.list_items("Structures")

    # The node's voxels are 12 mm from their true place, which only its grid transform restores.
    volume, study = load_from_database(phantoms, "phantom_10")
    volume.SetOrigin(*(volume.GetOrigin() + np.array([0, 0, 12])))
    grid = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLGridTransformNode", "2: CT acquisition transform")
    volume.SetAndObserveTransformNodeID(grid.GetID())
    logic, hierarchy = PCASynthSegmentLogic(), slicer.mrmlScene.GetSubjectHierarchyNode()
    with pytest.raises(EngineError, match="grid transform"):
        logic.export(create_segmentation(volume, {"A": slicer.util.arrayFromVolume(volume) > 0}), tmp_path / "out")
    result = logic.segment(project, volume)
    assert hierarchy.GetItemParent(hierarchy.GetItemByDataNode(result)) == study
    truth_volume, truth = load_case(phantoms / "test/phantom_10")
    assert compute_dice(*(get_segment_mask(each, "Parotid_L", truth_volume) for each in (result, truth))) > 0.6
    logic.exportToDatabase(result)
    study_uid = pydicom.dcmread(tmp_path / "export/phantom_10/rtstruct.dcm").StudyInstanceUID
    modalities = [each.Modality for each in read_database_headers() if each.StudyInstanceUID == study_uid]
    assert modalities.count("RTSTRUCT") == 2

    names = {
        scene.exportCase(tmp_path / name, load_from_database(phantoms, name)[0]).name
        for name in ("phantom_10", "phantom_11")
    }
    assert len(names) == 2


def test_the_work_list_opens_the_worst_contour_and_the_model_outlasts_the_scene(
    application, project, phantoms, tmp_path
):
    driver = PanelDriver(application, "PCASynthSegment")
    driver.enter_text("Model", model := project / "model.safetensors")
    driver.wait_for_task()
    driver.panel.saveLastProject(str(tmp_path))
    slicer.mrmlScene.Clear(False)
    driver.panel.enter()
    assert driver.get_text("Model") == driver.get_text("recentModels") == str(model)

    driver.enter_text("InputFolder", phantoms / "test")
    driver.enter_text("OutputFolder", tmp_path / "contours")
    driver.click_button("Segment folder")
    entries = driver.list_items("workList")
    assert len(entries) == 6 and entries == sorted(entries, key=lambda text: float(text.split()[0]))
    for _ in range(2):
        driver.click_item("workList", 0)
    (segmentation,), (_, case, structure) = slicer.util.getNodesByClass("vtkMRMLSegmentationNode"), entries[0].split()
    centre = segmentation.GetSegmentCenterRAS(segmentation.GetSegmentation().GetSegmentIdBySegmentName(structure))
    assert segmentation.GetName().startswith(case.rstrip(":"))
    assert slicer.util.getNode("vtkMRMLSliceNodeRed").GetSliceOffset() == pytest.approx(centre[2], abs=3)

    driver.select_option("Output", segmentation.GetName())
    driver.click_button("Segment")
    assert len(scene.listSegmentNames(segmentation)) == 6 and "Parotid_L (2)" in scene.listSegmentNames(segmentation)
    driver.click_button("Show 3D")
    segment_ids = segmentation.GetSegmentation().GetSegmentIDs()
    surfaces = [segmentation.GetClosedSurfaceInternalRepresentation(each).GetBounds() for each in segment_ids]
    segmentation.RemoveClosedSurfaceRepresentation()
    segmentation.CreateClosedSurfaceRepresentation()
    expected = [segmentation.GetClosedSurfaceInternalRepresentation(each).GetBounds() for each in segment_ids]
    assert np.allclose(surfaces, expected, atol=0.01) and len(set(surfaces)) >= 3


def test_batch_commands_make_a_project_that_the_validate_button_scores(application, tmp_path, capsys):
    cohorts, project = tiny_cases.write_cohorts(tmp_path), tmp_path / "project"
    for arguments in (
        ("add", project, cohorts / "contoured"),
        ("remove", project, "c2"),
        ("train", project, "--steps", 2),
        ("propagate", cohorts / "contoured/c0", cohorts / "test/t20", "--out", tmp_path / "propagated"),
        ("inspect", project),
    ):
        assert batch.main(list(map(str, arguments))) == 0
    assert '"steps": 2' in capsys.readouterr().out and (tmp_path / "propagated/volumes.csv").is_file()
    driver = PanelDriver(application, "PCASynthTrain")
    driver.enter_text("Project", project)
    driver.click_button("Validate")
    rows = get_table_rows(driver.find_widget("ValidationTable").mrmlTableNode())
    assert [(row["Structure"], row["Patients"]) for row in rows[:2]] == [("Liver", "2"), ("Spleen", "2")]


def test_add_all_pairs_by_geometry_and_leaves_out_doses_and_ambiguous_scans(application, phantoms, tmp_path):
    twice, _ = load_case(phantoms / "contoured/phantom_01")
    twice.SetOrigin(*(twice.GetOrigin() + np.array([1.3, 0, 0])))
    create_segmentation(twice, {"Other": slicer.util.arrayFromVolume(twice) > 0})
    _, contours = load_case(phantoms / "contoured/phantom_00")
    contours.SetNodeReferenceID(contours.GetReferenceImageGeometryReferenceRole(), None)
    dose = load_volume(phantoms / "contoured/phantom_00/structures/Parotid_L.nii.gz", "3: RTDOSE: Plan")
    driver = PanelDriver(application, "PCASynth")
    driver.click_button("Add all")
    assert driver.list_items("sceneCases") == ["phantom_00: reference"]
    assert f"{dose.GetName()} is a dose" in driver.get_text() and "has 2 segmentations" in driver.get_text()


def test_a_task_survives_failed_polls_and_observers_and_is_then_released(application, tmp_path, monkeypatch):
    job, failures = JobDirectory(tmp_path), [OSError("the share is away")] * 3
    read_events = job.read_new_events

    def fail_at_first():
        if failures:
            raise failures.pop()
        return read_events()

    def run_process():
        line = '{"kind": "result", "message": "", "data": {"value": 7}}'
        script = f"import time; time.sleep(0.3); print({line!r}, file=open('events.jsonl', 'w'))"
        job.events.touch()
        return (yield Process(job).start([ENGINE_PYTHON, "-c", script], {}))

    # A logged traceback would keep the task alive.
    monkeypatch.setattr("logging.exception", lambda _: None)
    monkeypatch.setattr(job, "read_new_events", fail_at_first)
    driver = PanelDriver(application, "PCASynth")
    driver.panel.runTask(lambda: Task(run_process()), lambda value: 1 / (value - 7))
    task = driver.panel.task
    task.observe(lambda *_: 1 / 0)
    assert task.wait() == 7 and not failures
    assert "could not be shown: division by zero" in driver.get_text()
    reference = weakref.ref(task)
    del task
    gc.collect()
    assert reference() is None


def test_a_failed_installation_leaves_the_working_engine(tmp_path):
    with pytest.raises(EngineError, match="Installing uv failed"):
        engine.Engine().install(tmp_path)
    assert engine.Engine().python == ENGINE_PYTHON


@pytest.mark.parametrize(
    ("capabilities", "expected"), [("8.6", "auto"), ("8.6\n6.1", "cu126"), ("7.0", "cu126"), ("N/A", "auto")]
)
def test_pascal_and_volta_get_a_torch_build_with_their_kernels(tmp_path, monkeypatch, capabilities, expected):
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{capabilities}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert engine.chooseTorchBackend() == expected


def test_an_older_slicer_is_told_which_version_is_needed():
    script = (
        "import sys, unittest.mock as mock; sys.modules['slicer'] = mock.MagicMock(); sys.version_info = (3, 9); "
        "import PCASynthLib"
    )
    result = subprocess.run(
        [ENGINE_PYTHON, "-c", script],
        cwd=ROOT / "PCASynth",
        env=get_startup_environment(),
        capture_output=True,
        text=True,
    )
    assert "needs Slicer 5.10 or newer" in result.stderr
