"""The real panels, driven by mouse and keyboard events."""

import shutil
from functools import partial

import numpy as np
import pytest
import qt
import slicer
from scene_helpers import get_table_rows, load_case, load_volume, read_mask

import tiny_cases
from panel_driver import PanelDriver, wait_until


def test_panels_run_pipeline_from_phantom_data_to_rtstruct(application, tmp_path, monkeypatch):
    driver = PanelDriver(application, "PCASynth")
    monkeypatch.setattr(
        driver.panel.logic, "makeSampleData", partial(driver.panel.logic.makeSampleData, tmp_path, True)
    )
    driver.click_button("Use phantom data")
    test = driver.get_text().rpartition(" in ")[2].rstrip(".")
    driver.enter_text("Project", tmp_path / "project")
    driver.click_button("Check cases")
    assert driver.get_text() == "10 cases, 0 with problems." and len(driver.list_rows("CohortTable")) == 10
    for name in ("Bone_Mandible", "Glnd_Submand_L", "Glnd_Submand_R", "SpinalCord"):
        driver.toggle_item("Structures", name)
    driver.click_button("Learn")
    assert driver.get_text().startswith("4 shape models are ready")

    driver = PanelDriver(application, "PCASynthTrain")
    driver.enter_text("Minutes", "0.3")
    driver.click_button("Train", wait=False)
    wait_until(lambda: "left" in driver.get_text() and "loss" in driver.get_text("summary"))
    assert not driver.find_widget("Train").property("enabled")
    driver.click_button("Cancel")
    assert driver.get_text().startswith("Cancelled")
    driver.click_button("Resume")
    assert "Parotid_R: " in driver.get_text("summary") and "SpinalCord" not in driver.get_text("summary")

    driver = PanelDriver(application, "PCASynthSegment")
    driver.wait_for_task()
    assert "Validation Dice on 1 held-out case" in driver.get_text("modelCard")
    driver.enter_text("InputFolder", test)
    driver.enter_text("OutputFolder", tmp_path / "contours")
    driver.click_button("Segment folder")
    driver.select_option("cases", "phantom_11")
    driver.click_button("Load case")
    result = driver.find_widget("Result").currentNode()
    assert result.GetName() == "phantom_11 contours"
    # A manual correction, so that the rest does not depend on how many steps fit in the training time.
    mask = read_mask(f"{test}/phantom_11/structures/Parotid_L.nii.gz").astype(np.uint8)
    segment_id = result.GetSegmentation().GetSegmentIdBySegmentName("Parotid_L")
    slicer.util.updateSegmentBinaryLabelmapFromArray(mask, result, segment_id, slicer.util.getNode("phantom_11"))
    driver.enter_text("ExportFolder", tmp_path / "export")
    driver.click_button("Export")
    assert (tmp_path / "export/phantom_11/rtstruct.dcm").is_file()
    driver.click_button("Add to contoured cases")
    assert driver.get_text().startswith("Added.")
    assert len(list((tmp_path / "project/added").glob("added_*"))) == 1


def test_segment_panel_fills_tables_and_renders_result(application, project, phantoms):
    load_case(phantoms / "test/phantom_10")[1].SetDisplayVisibility(False)
    driver = PanelDriver(application, "PCASynthSegment")
    driver.enter_text("Model", project / "model.safetensors")
    driver.wait_for_task()
    driver.select_option("Volume", "phantom_10")
    driver.click_button("Segment")
    assert "clinician must review" in driver.get_text()
    assert driver.list_rows("ReviewTable")[0][0] == "Parotid_L"
    driver.select_option("Reference", "reference")
    driver.click_button("Compute Dice")
    rows = driver.list_rows("DiceTable")
    assert [row[0] for row in rows] == ["Parotid_L", "Parotid_R", "Mean"]
    assert driver.get_text("modelCard").startswith(f"Model {rows[0][-1]}:")

    slicer.util.getNode("reference").SetDisplayVisibility(False)
    axial = np.split(application.render_views().astype(int), 3, axis=1)[0]
    red, green, blue = np.moveaxis(axial, -1, 0)
    left_parotid = (blue > red + 60) & (blue > green + 30)
    # The patient's left is on the image's right.
    assert left_parotid.sum() > 200 and np.argwhere(left_parotid)[:, 1].min() > axial.shape[1] / 2


def test_segment_panel_refuses_out_of_distribution_scan_unless_allowed(application, project, phantoms):
    volume = load_volume(phantoms / "test/phantom_10/image.nii.gz")
    volume.SetSpacing(np.array(volume.GetSpacing()) / 4)
    driver = PanelDriver(application, "PCASynthSegment")
    driver.enter_text("Model", project / "model.safetensors")
    driver.wait_for_task()
    driver.select_option("Volume", "scan")
    driver.click_button("Segment")
    assert "distribution" in driver.get_text() and not slicer.util.getNodesByClass("vtkMRMLSegmentationNode")
    driver.toggle_check_box("AllowOutOfDistribution")
    driver.click_button("Segment")
    assert driver.get_text().startswith("The scan is out of distribution for this model: ")
    assert driver.find_widget("Result").currentNode().GetName() == "scan PCASynth"

    driver.toggle_check_box("AllowOutOfDistribution")
    driver.select_option("Volume", load_volume(phantoms / "test/phantom_10/image.nii.gz", "valid").GetName())
    driver.select_option("Modality", "MR")
    driver.click_button("Segment")
    assert "MR" in driver.get_text() and len(slicer.util.getNodesByClass("vtkMRMLSegmentationNode")) == 1


def test_shape_panel_reviews_project_and_synthesizes_cases(application, project, tmp_path):
    driver = PanelDriver(application, "PCASynth")
    driver.enter_text("Project", project)
    driver.click_button("Show modes")
    assert "Open project first" in driver.get_text()
    driver.click_button("Open project")
    driver.select_option("template", "phantom_02")
    driver.click_button("Show registration")
    assert len(slicer.util.getNodesByClass("vtkMRMLGridTransformNode")) == 1
    for _ in range(2):
        driver.click_button("Plot variance")
    (chart,) = slicer.util.getNodesByClass("vtkMRMLPlotChartNode")
    assert float(get_table_rows(chart.GetNthPlotSeriesNode(0).GetTableNode())[-1]["phantom_00"]) == pytest.approx(100)

    driver.click_button("Show modes")
    before = application.render_views().astype(int)
    driver.move_slider("deviations", 30)
    moved = application.render_views().astype(int)
    assert np.mean(np.abs(moved - before) > 30) > 0.01
    assert np.mean((np.ptp(moved, axis=-1) > 40) != (np.ptp(before, axis=-1) > 40)) > 0.001, "the contours did not move"
    driver.move_slider("deviations", -30)
    assert np.array_equal(application.render_views(), before)

    driver.enter_text("Count", 2)
    driver.click_button("Generate into scene")
    assert slicer.util.getNode("synthetic_00002 contours").GetSegmentation().GetNumberOfSegments() == 3
    driver.enter_text("SyntheticFolder", tmp_path)
    driver.select_option("Format", "nnunet")
    driver.click_button("Generate to folder")
    assert len(list((tmp_path / "labelsTr").iterdir())) == 2
    driver.click_button("Add all")
    assert not driver.list_items("sceneCases")


def test_panel_state_round_trips_through_mrb(application, phantoms, tmp_path):
    driver = PanelDriver(application, "PCASynth")
    first, _ = load_case(phantoms / "contoured/phantom_00")
    load_case(phantoms / "contoured/phantom_01", ["Parotid_L"])
    load_volume(phantoms / "population/phantom_05/image.nii.gz", "<b>plain</b>")
    driver.click_button("Add all")
    driver.enter_text("Population", phantoms / "test")
    driver.select_option("Recipe", "pca-paper")
    driver.enter_text("Count", 7)
    driver.select_option("Volume", "phantom_01")
    driver.click_button("Check cases")
    driver.toggle_item("Structures", "Parotid_R")

    def get_panel_state():
        return (
            driver.list_items("sceneCases"),
            driver.list_check_states("Structures"),
            [driver.get_text(name) for name in ("Population", "Recipe", "Count")],
            driver.get_node_name("Volume"),
            len(driver.list_rows("CohortTable")),
        )

    initial_state = get_panel_state()
    names = ["phantom_00: reference", "phantom_01: reference", "<b>plain</b>: uncontoured"]
    assert initial_state == (names, [True, False], [str(phantoms / "test"), "pca-paper", 7], "phantom_01", 5)
    assert slicer.mrmlScene.WriteToMRB(str(tmp_path / "scene.mrb"))
    slicer.mrmlScene.RemoveNode(first)
    assert get_panel_state()[0] == names[1:]
    slicer.mrmlScene.Clear(False)
    assert get_panel_state() == ([], [], ["", "default", 3], None, 0)
    assert slicer.mrmlScene.ReadFromMRB(str(tmp_path / "scene.mrb"), True)
    assert get_panel_state() == initial_state


def test_cleared_path_edit_is_not_restored(application):
    driver = PanelDriver(application, "PCASynth")
    driver.enter_text("Settings", "mine.toml")
    driver.enter_text("Settings", "")
    driver.select_option("Recipe", "standard")
    assert driver.get_text("Settings") == driver.panel.logic.getParameterNode().GetParameter("Settings") == ""


def test_train_panel_reattaches_to_running_job(application, project, tmp_path):
    driver = PanelDriver(application, "PCASynthTrain")
    driver.enter_text("Project", shutil.copytree(project, tmp_path / "project"))
    driver.click_button("Train", wait=False)
    application.close_panels()
    slicer.mrmlScene.Clear(False)

    driver = PanelDriver(application, "PCASynthTrain")
    wait_until(lambda: "Training: " in driver.get_text())
    driver.click_button("Cancel")
    assert driver.get_text().startswith("Cancelled") and list((tmp_path / "project/training").glob("*/checkpoint*"))


def test_engine_error_is_displayed_as_plain_text(application, phantoms, tmp_path):
    driver = PanelDriver(application, "PCASynth")
    driver.enter_text("Contoured", tmp_path / "<b>absent")
    driver.click_button("Check cases")
    assert driver.get_text() == f"{tmp_path}/<b>absent does not exist. Check the path."
    assert driver.panel._statusLabel.textFormat == qt.Qt.PlainText and driver.find_widget("Learn").property("enabled")


@pytest.mark.parametrize("module", ["PCASynth", "PCASynthTrain", "PCASynthSegment"])
def test_each_button_reports_its_missing_input(application, module):
    driver = PanelDriver(application, module)
    for button in driver.panel.form.buttons:
        if button.text not in (
            "Install engine",
            "Check set-up",
            "Build image",
            "Use phantom data",
            "Add",
            "Add all",
            "Remove",
        ):
            driver.click_button(button.text)
            assert driver.get_text().endswith("first."), button.text


def test_engine_installation_requires_confirmation(application):
    qt.QSettings().remove("PCASynth/EnginePython")
    application.confirms_dialogs = False
    driver = PanelDriver(application, "PCASynth")
    assert "not set up" in driver.get_text("engineStatus")
    for name in ("Install engine", "Use phantom data"):
        driver.click_button(name)
    assert len(application.dialogs) == 2 and "GB" in application.dialogs[0]
    assert not driver.panel.logic.engine.python and not driver.get_text()


def test_train_panel_runs_study_and_forecast_and_opens_reports(application, project, tmp_path):
    driver, cohorts = PanelDriver(application, "PCASynthTrain"), tiny_cases.write_cohorts(tmp_path / "data")
    driver.enter_text("Minutes", "0.1")
    for name, text in {"StudyContoured": cohorts / "contoured", "StudyTest": cohorts / "test", "Sizes": "2"}.items():
        driver.enter_text(name, text)
    driver.enter_text("StudyFolder", tmp_path / "study")
    driver.enter_text("Recipes", "standard")
    driver.click_button("Estimate")
    assert "Expected duration" in driver.get_text("studyNotes") and not (tmp_path / "study").exists()
    driver.click_button("Run study")
    (point,) = get_table_rows(driver.panel.logic.studyChart.GetNthPlotSeriesNode(0).GetTableNode())
    assert float(point["Contoured cases"]) == 2 and 0 <= float(point["standard"]) <= 1
    driver.enter_text("ForecastFolder", tmp_path / "forecast")
    driver.click_button("Run forecast")
    assert driver.list_rows("ForecastTable")[0][1] == "too few points"

    rows = "".join(f"=1+1,{size},{0.9 - 1 / size}\n" for size in (5, 10, 20, 40))
    (tmp_path / "table.csv").write_text(f"structure,training_size,dice\n{rows}")
    driver.enter_text("ForecastSource", tmp_path / "table.csv")
    driver.enter_text("Target", "0.88")
    for _ in range(2):
        driver.click_button("Run forecast")
    assert driver.list_rows("ForecastTable")[0][:2] == ["'=1+1", "50"]
    assert len(slicer.util.getNodesByClass("vtkMRMLPlotChartNode")) == 2
    last = get_table_rows(driver.panel.logic.forecastChart.GetNthPlotSeriesNode(0).GetTableNode())[-1]
    assert float(last["'=1+1, low"]) < float(last["'=1+1"]) == pytest.approx(0.9 - 1 / 320, abs=1e-4)

    driver.enter_text(
        "Project", shutil.copytree(project, tmp_path / "project", ignore=shutil.ignore_patterns("*.html"))
    )
    for name in ("Open report", "Open study report", "Open forecast report"):
        driver.click_button(name)
    assert application.opened_paths[-3:] == [
        tmp_path / name / "report.html" for name in ("project", "study", "forecast")
    ]
    assert all(path.is_file() for path in application.opened_paths[-3:])
