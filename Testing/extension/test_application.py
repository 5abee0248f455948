"""What only the Slicer application can show: its DICOM module, its Segment Editor and its window."""

import shutil

import numpy as np
import pydicom
import pytest
import slicer
import vtk
from DICOMLib import DICOMUtils
from scene_helpers import (
    compute_dice,
    get_segment_mask,
    import_files,
    load_case,
    read_database_headers,
    run_cli,
)

from panel_driver import PanelDriver, wait_until
from PCASynth import PCASynthLogic
from PCASynthLib.task import Task


def tilt_gantry(files):
    headers = [pydicom.dcmread(file) for file in files]
    middle = np.mean([header.ImagePositionPatient[2] for header in headers])
    for file, header in zip(files, headers, strict=True):
        x, y, z = header.ImagePositionPatient
        shift = round(0.25 * (z - middle) / header.PixelSpacing[0])
        # Whole rows, so that the anatomy stays in place.
        header.PixelData = np.roll(header.pixel_array, -shift, axis=0).tobytes()
        header.ImagePositionPatient = [x, round(y + shift * header.PixelSpacing[0], 4), z]
        header.save_as(file)


def thin_upper_slices(files):
    for file in files[len(files) * 2 // 3 :: 2]:
        file.unlink()


@pytest.mark.parametrize("distort", [lambda _: None, tilt_gantry, thin_upper_slices], ids=["even", "tilted", "uneven"])
def test_a_series_from_the_dicom_module_gets_its_rtstruct_in_place(application, project, phantoms, tmp_path, distort):
    run_cli("convert", phantoms / "test/phantom_10", "--out", tmp_path / "export", "--format", "rtstruct")
    series = tmp_path / "export/phantom_10/dicom"
    distort(sorted(series.iterdir(), key=lambda file: pydicom.dcmread(file).ImagePositionPatient[2]))
    application.open_database(tmp_path / "database")
    import_files(series.iterdir())
    header = read_database_headers()[0]
    DICOMUtils.loadSeriesByUID([header.SeriesInstanceUID])

    driver = PanelDriver(application, "PCASynthSegment")
    driver.enter_text("Model", project / "model.safetensors")
    driver.wait_for_task()
    driver.click_button("Segment")
    assert "clinician must review" in driver.get_text()
    result, hierarchy = driver.find_widget("Result").currentNode(), slicer.mrmlScene.GetSubjectHierarchyNode()
    study = hierarchy.GetItemParent(hierarchy.GetItemByDataNode(result))
    assert hierarchy.GetItemUID(study, "DICOM") == header.StudyInstanceUID
    driver.click_button("Export to database")
    assert driver.get_text().startswith("The contours are in the DICOM database, unapproved.")

    (added,) = (each for each in read_database_headers() if each.Modality == "RTSTRUCT")
    assert (added.PatientID, added.StudyInstanceUID) == (header.PatientID, header.StudyInstanceUID)
    assert added.ReferencedFrameOfReferenceSequence[0].FrameOfReferenceUID == header.FrameOfReferenceUID
    number = next(roi.ROINumber for roi in added.StructureSetROISequence if roi.ROIName == "Parotid_L")
    (contours,) = (roi.ContourSequence for roi in added.ROIContourSequence if roi.ReferencedROINumber == number)
    centre = np.concatenate([np.reshape(each.ContourData, (-1, 3)) for each in contours]).mean(axis=0) * (-1, -1, 1)
    volume, truth = load_case(phantoms / "test/phantom_10")
    assert compute_dice(*(get_segment_mask(each, "Parotid_L", volume) for each in (result, truth))) > 0.6
    assert centre == pytest.approx(truth.GetSegmentCenterRAS(truth.GetSegmentation().GetNthSegmentID(0)), abs=6)


def test_a_brush_stroke_in_the_loop_reaches_the_project(application, phantoms, tmp_path):
    scans = shutil.copytree(phantoms / "contoured", tmp_path / "scans", ignore=shutil.ignore_patterns("structures"))
    driver = PanelDriver(application, "PCASynthTrain")
    for name, text in {"Project": tmp_path / "project", "LoopScans": scans, "LoopStructures": "Larynx"}.items():
        driver.enter_text(name, text)
    for button in ("Suggest scans", "Open next"):
        driver.click_button(button)
    editor, case = driver.find_widget("editor"), driver.panel.loopSection.loop.current
    application.click(editor.findChild("QToolButton", "Paint"))
    for name, value in {"BrushSphere": 1, "BrushDiameterIsRelative": 0, "BrushAbsoluteDiameter": 40}.items():
        editor.activeEffect().setCommonParameter(name, value)
    view = slicer.app.layoutManager().sliceWidget("Red").sliceView()
    view.interactor().SetEventPosition(view.width // 2, view.height // 2)
    for event in ("MouseMoveEvent", "LeftButtonPressEvent", "MouseMoveEvent", "LeftButtonReleaseEvent"):
        view.interactor().InvokeEvent(getattr(vtk.vtkCommand, event))
    painted = get_segment_mask(case.segmentation, "Larynx", case.volume)
    assert painted.sum() * np.prod(case.volume.GetSpacing()) == pytest.approx(4 / 3 * np.pi * 20**3, rel=0.3)

    wait_until(lambda: not Task.runningTasks)
    assert editor.segmentationNode() is case.segmentation
    centre = case.segmentation.GetSegmentCenterRAS(editor.currentSegmentID())
    driver.click_button("Accept and next")
    wait_until(lambda: not Task.runningTasks)
    next_case = driver.panel.loopSection.loop.current
    assert editor.segmentationNode() is next_case.segmentation is not case.segmentation
    assert editor.sourceVolumeNode() is next_case.volume
    PCASynthLogic().learn(None, scans, tmp_path / "project")
    stored = PCASynthLogic().reviewRegistration(tmp_path / "project", case.name, next_case.name)["contours"]
    assert stored.GetSegmentCenterRAS("Segment_1") == pytest.approx(centre, abs=5)
    slicer.util.selectModule("Data")
    assert editor.activeEffect() is None


def test_an_error_at_the_bottom_of_a_panel_scrolls_into_view(application):
    driver = PanelDriver(application, "PCASynthSegment")
    area = slicer.util.mainWindow().findChild("qSlicerModulePanel").findChild("QScrollArea")
    wait_until(lambda: area.verticalScrollBar().maximum, 5)
    area.verticalScrollBar().value = area.verticalScrollBar().maximum
    driver.click_button("Export")
    assert slicer.util.mainWindow().statusBar().currentMessage() == "Choose a result first."
    wait_until(lambda: not driver.find_widget("status").visibleRegion().isEmpty(), 5)
