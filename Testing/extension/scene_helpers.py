"""Helpers for tests on Slicer's side of the process boundary."""

import subprocess

import ctk
import numpy as np
import pydicom
import SimpleITK as sitk
import slicer

from paths import ENGINE_PYTHON
from slicer_backend import get_startup_environment


def run_cli(*arguments):
    command = [ENGINE_PYTHON, "-m", "pca_synth", *map(str, arguments)]
    result = subprocess.run(command, env=get_startup_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def load_volume(path, name="scan"):
    """Load `path` with the Volumes module's reader."""
    return slicer.modules.volumes.logic().AddArchetypeVolume(str(path), name, 4)


def get_segment_mask(segmentation, name, volume):
    segment_id = segmentation.GetSegmentation().GetSegmentIdBySegmentName(name)
    assert segment_id, f"no segment is named {name}"
    return slicer.util.arrayFromSegmentBinaryLabelmap(segmentation, segment_id, volume) > 0


def read_mask(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path)) > 0


def compute_dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum())


def create_segmentation(volume, masks, name="reference"):
    """Add a segmentation node with one segment per entry of `masks`."""
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", name)
    node.CreateDefaultDisplayNodes()
    node.SetReferenceImageGeometryParameterFromVolumeNode(volume)
    for structure, mask in masks.items():
        segment_id = node.GetSegmentation().AddEmptySegment("", structure)
        slicer.util.updateSegmentBinaryLabelmapFromArray(mask.astype(np.uint8), node, segment_id, volume)
    return node


def load_case(directory, names=("Parotid_L", "Parotid_R")):
    volume = load_volume(directory / "image.nii.gz", directory.name)
    return volume, create_segmentation(
        volume, {name: read_mask(directory / f"structures/{name}.nii.gz") for name in names}
    )


def get_table_rows(table):
    columns = range(table.GetNumberOfColumns())
    return [
        {table.GetColumnName(c): table.GetCellText(row, c) for c in columns} for row in range(table.GetNumberOfRows())
    ]


def import_files(paths):
    """Index DICOM files in Slicer's database."""
    indexer = ctk.ctkDICOMIndexer()
    indexer.addListOfFiles(slicer.dicomDatabase, list(map(str, paths)), False)
    indexer.waitForImportFinished()


def read_database_headers():
    return [pydicom.dcmread(file, stop_before_pixels=True) for file in slicer.dicomDatabase.allFiles()]
