"""Which entries of a directory are cases, and which source gives a case's contours."""

import re
import zipfile

import numpy as np
import pytest

import pca_synth
from dicom_export import Export
from image_files import (
    GRID,
    SPHERES,
    assert_matches_spheres,
    make_ct,
    make_label_map,
    make_sphere,
    write_case,
    write_image,
)
from pca_synth import InputError
from pca_synth.cohort.case import CaseContents
from pca_synth.cohort.discovery import find_cases
from pca_synth.cohort.names import Naming
from pca_synth.cohort.writing import write_case_files
from pca_synth.geometry.volume import Volume
from pca_synth.settings import DicomSettings, NameSettings
from pca_synth.text import split_structure_list
from support import get_messages, read_contours

LAYOUT_NAMES = ["images", "labels", "masks", "structures", "ct", "imagesTr", "body"]
CONTOURS = {name: Volume(make_sphere(GRID, *sphere), GRID) for name, sphere in SPHERES.items()}
OTHER_MASK = make_sphere(GRID, (10, 0, 0), 5)


def count_sources(path, **options):
    return {case.name: len(case.sources) for case in find_cases(path, **options)}


def write_export(directory, patient_id="A"):
    export = Export.from_volume(directory, Volume(make_ct(), GRID), PatientID=patient_id)
    export.write_rtstruct(
        {name: export.make_sphere_contours(np.array(centre), radius) for name, (centre, radius) in SPHERES.items()}
    )


def write_segmentation(path, names, label_map):
    header = {}
    for index, name in enumerate(names):
        header |= {
            f"Segment{index}_Name": name,
            f"Segment{index}_Layer": "0",
            f"Segment{index}_LabelValue": f"{index + 1}",
        }
    return write_image(path, label_map.astype(np.uint8), **header)


def read_selected(path, *selectors):
    return read_contours(path, dicom=DicomSettings(structure_set=selectors))


@pytest.mark.parametrize("write_patient", [write_case, write_export], ids=["NIfTI", "DICOM"])
@pytest.mark.parametrize(
    ("extra_files", "expected_names"),
    [
        (["ct.nii.gz"], ["ct"]),
        (["template.nrrd"], ["template"]),
        (["images/image.nii.gz"], ["images"]),
        (["images/x.nii.gz"], ["x"]),
        (["images/x.nii.gz", "images/y.nii.gz", "ct.nii.gz"], ["ct", "x", "y"]),
    ],
    ids=str,
)
def test_extra_scans_do_not_hide_the_cohorts_cases(tmp_path, write_patient, extra_files, expected_names):
    for name in ("p1", "p2"):
        write_patient(tmp_path / name)
    for name in extra_files:
        write_image(tmp_path / name)
    cases = {case.name: case for case in find_cases(tmp_path)}
    assert cases.keys() == {"p1", "p2", *expected_names}
    assert_matches_spheres(cases["p2"].read_contours(Naming()))
    assert all(np.array_equal(case.read_scan().array, make_ct()) for case in cases.values())


@pytest.mark.parametrize("names", [["images"], ["masks"], ["images", "labels", "structures"]], ids=str)
def test_uncontoured_cases_named_like_layout_directories_are_read_back(tmp_path, names):
    for name in names:
        write_image(tmp_path / name / "image.nii.gz")
    assert count_sources(tmp_path) == dict.fromkeys(names, 0)


def test_case_with_two_scans_beside_a_loose_scan_is_reported(tmp_path):
    for name in ("ct", "p1/first", "p1/second"):
        write_image(tmp_path / f"{name}.nii.gz")
    cases = find_cases(tmp_path)
    assert [case.name for case in cases] == ["ct", "p1"]
    with pytest.raises(InputError, match="more than one scan"):
        cases[1].read_scan()


def test_scan_with_its_own_masks_beside_case_directories_is_one_more_case(tmp_path):
    for directory in ("root", "root/p1"):
        write_case(tmp_path / directory)
    assert count_sources(tmp_path / "root") == {"p1": 2, "root": 2}


@pytest.mark.parametrize(
    ("scan", "masks"),
    [
        ("images/ct", ["masks/gtv", "masks/node"]),
        ("ct/planning", ["structures/gtv", "structures/node"]),
        ("images/ct", ["gtv", "node"]),
        ("planning", ["auto/gtv", "auto/node"]),
        ("ct", ["structures/T1", "structures/T2"]),
        ("ct", ["labels/gtv", "labels/node"]),
    ],
    ids=str,
)
def test_scan_and_masks_in_subdirectories_are_one_case(tmp_path, scan, masks):
    write_image(tmp_path / f"p1/{scan}.nii.gz")
    for name in masks:
        write_image(tmp_path / f"p1/{name}.nii.gz", OTHER_MASK)
    for path in (tmp_path, tmp_path / "p1"):
        assert count_sources(path) == count_sources(path, contours_only=True) == {"p1": 2}


@pytest.mark.parametrize("names", [[name] for name in LAYOUT_NAMES] + [LAYOUT_NAMES, ["images", "labels"]], ids=str)
@pytest.mark.parametrize("format", ["nifti", "seg.nrrd"])
@pytest.mark.parametrize("scan_name", ["image", None])
def test_cases_named_like_layout_directories_are_read_back(tmp_path, names, format, scan_name):
    for name in names:
        (tmp_path / name).mkdir()
        write_case_files(tmp_path / name, CaseContents(name, Volume(make_ct(), GRID), CONTOURS), format, scan_name)
    cases = find_cases(tmp_path, contours_only=scan_name is None)
    assert [case.name for case in cases] == sorted(names)
    for case in cases:
        assert_matches_spheres(case.read_contours(Naming()))
        assert (case.scan is None) == (scan_name is None)


@pytest.mark.parametrize("extension", ["nii", "nii.gz"])
@pytest.mark.parametrize("scan_count", [1, 3])
@pytest.mark.parametrize("defect", ["blank", "damaged"])
def test_flat_cohort_with_a_defective_scan_keeps_its_cases(tmp_path, extension, scan_count, defect):
    names = ["body", "b", "c"][:scan_count]
    for seed, name in enumerate(names):
        write_image(tmp_path / f"{name}.{extension}", make_ct(seed=seed))
    path = write_image(tmp_path / f"z.{extension}", np.zeros(GRID.shape, np.int16))
    if defect == "damaged":
        path.write_text("lost")
    assert count_sources(tmp_path) == dict.fromkeys([*names, "z"], 0)


def test_flat_label_maps_with_different_values_are_a_case_each(tmp_path):
    for name, values in {"a": (1, 0), "b": (1, 100), "c": (0, 0)}.items():
        write_image(tmp_path / f"{name}.nii.gz", make_label_map(values=values))
    cases = find_cases(tmp_path, contours_only=True)
    assert [list(case.read_contours(Naming())) for case in cases] == [["Label_1"], ["Label_1", "Label_100"], []]


def test_directory_outside_a_paired_layout_is_reported(tmp_path, events):
    for name in ("a", "b"):
        write_image(tmp_path / f"images/{name}.nii.gz")
        for directory in ("labels", "predictions"):
            write_image(tmp_path / f"{directory}/{name}.nii.gz", make_label_map())
    assert count_sources(tmp_path) == {"a": 1, "b": 1}
    assert "predictions is not part of the layout" in get_messages(events, "warning")[0]


def test_archive_is_named_as_the_cause(tmp_path, events):
    path = tmp_path / "p2/export.zip"
    path.parent.mkdir()
    zipfile.ZipFile(path, "w").close()
    for given_path in (path, path.parent, tmp_path):
        with pytest.raises(InputError, match=r"export\.zip is an archive.*Unpack"):
            find_cases(given_path)[0].read_scan()
    write_case(tmp_path / "p1")
    for name in ("p1.zip", "p3.tar.gz"):
        (tmp_path / name).touch()
    assert list(count_sources(tmp_path)) == ["p1", "p2"]
    assert [message.split()[0] for message in get_messages(events, "warning")] == [str(tmp_path / "p3.tar.gz")]


@pytest.mark.parametrize("structure", ["Parotid_L", "GTV"], ids=["conflicting", "disjoint"])
@pytest.mark.parametrize("file_name", ["edit.seg.nrrd", "seg.seg.nrrd", "structures/{}.nii.gz", "{}.nii.gz"])
@pytest.mark.parametrize("export_directory", [".", "dicom"])
def test_masks_beside_a_structure_set_need_a_choice_that_the_message_gives(
    tmp_path, structure, file_name, export_directory
):
    write_export(tmp_path / "p1" / export_directory)
    write_segmentation(tmp_path / "p1" / file_name.format(structure), [structure], OTHER_MASK)
    for path in (tmp_path, tmp_path / "p1"):
        assert np.array_equal(find_cases(path)[0].read_scan().array, make_ct())
        with pytest.raises(InputError, match="two sources of contours") as error:
            read_contours(path)
        dicom_selector, file_selector = re.findall(r'--structure-set "(.*?)"', str(error.value))
        assert_matches_spheres(read_selected(path, dicom_selector))
        assert_matches_spheres(read_selected(path, "RTSTRUCT"))
        ((name, mask),) = read_selected(path, file_selector).items()
        assert name == structure and np.array_equal(mask.crop_or_pad(GRID).array, OTHER_MASK)
    if structure == "GTV":
        assert read_selected(path, dicom_selector, file_selector).keys() == {"GTV", *SPHERES}


def test_series_beside_mask_files_gives_its_patient_and_modality(tmp_path):
    write_export(tmp_path)
    write_segmentation(tmp_path / "seg.seg.nrrd", ["GTV"], OTHER_MASK)
    (case,) = find_cases(tmp_path, modality="MR")
    assert case.modality == "CT" and case.patient_ids == case.scan.patient_ids != ()


def test_damaged_dicom_file_beside_masks_needs_a_choice(tmp_path):
    write_case(tmp_path)
    (tmp_path / "RS.dcm").write_text("lost")
    with pytest.raises(InputError, match=r"RS\.dcm"):
        read_contours(tmp_path)
    assert_matches_spheres(read_selected(tmp_path, "structures"))


def test_sources_that_agree_need_no_choice(tmp_path):
    write_export(tmp_path)
    write_image(tmp_path / "ct.nii.gz")
    write_image(tmp_path / "structures/Lt Parotid.nii.gz", read_contours(tmp_path)["Parotid_L"].crop_or_pad(GRID).array)
    assert_matches_spheres(read_contours(tmp_path))
    write_image(tmp_path / "structures/Parotid_R.nii.gz", OTHER_MASK)
    with pytest.raises(InputError, match="two sources of contours"):
        read_contours(tmp_path)


def test_segmentation_or_mask_directory_can_be_selected(tmp_path):
    write_case(tmp_path)
    write_segmentation(tmp_path / "edit.seg.nrrd", ["Parotid_L"], OTHER_MASK)
    with pytest.raises(InputError, match=r"structures.*edit\.seg\.nrrd.*--structure-set"):
        list(find_cases(tmp_path)[0].read_raw_rois())
    assert_matches_spheres(read_selected(tmp_path, "structures/"))
    for selector in ("edit", "edit.seg.nrrd", ".seg.nrrd"):
        assert [mask.array.sum() for mask in read_selected(tmp_path, selector).values()] == [OTHER_MASK.sum()]


def test_two_rois_of_one_name_are_numbered_and_can_be_selected(tmp_path, events):
    write_image(tmp_path / "p1/ct.nii.gz")
    label_map = make_label_map()
    label_map[0, 12, 15] = 3
    write_segmentation(tmp_path / "p1/a.seg.nrrd", ["Lesion", "Lesion", "Point"], label_map)
    sizes = {"Lesion (1)": np.sum(label_map == 1), "Lesion (2)": np.sum(label_map == 2), "Point": 1}
    converted = read_contours(pca_synth.convert(tmp_path / "p1", tmp_path / "out")["p1"])
    assert {name: mask.array.sum() for name, mask in converted.items()} == sizes
    assert "different contours of Lesion" in get_messages(events, "warning")[0]
    (case,) = find_cases(tmp_path / "p1")
    with pytest.raises(InputError, match=re.escape('"Lesion" = ["Lesion (1)"]')):
        case.read_contours(Naming(), ["Lesion"])
    assert list(case.read_contours(Naming(), ["Point", "Lesion (2)"])) == ["Point", "Lesion (2)"]
    aliased = case.read_contours(Naming(NameSettings(aliases={"Lesion": ("Lesion (2)",)})), ["Lesion"])
    assert aliased["Lesion"].array.sum() == sizes["Lesion (2)"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Parotid_L, Cord,,", ["Parotid_L", "Cord"]),
        ('Cord, "Node, level 2",GTV', ["Cord", "Node, level 2", "GTV"]),
        ("Cord,PTV 59,4,PTV 59", ["Cord", "PTV 59,4", "PTV 59"]),
        ("", []),
    ],
)
def test_structure_list_keeps_commas_in_quoted_and_existing_names(text, expected):
    assert split_structure_list(text, ["PTV 59,4", "Cord"]) == expected
