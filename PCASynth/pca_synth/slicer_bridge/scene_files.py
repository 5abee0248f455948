"""Scans and contours as files that Slicer loads without conversion."""

from pathlib import Path

from pca_synth.cohort.names import get_appearance
from pca_synth.geometry.volume import Contours, Volume
from pca_synth.io.images import write_array
from pca_synth.io.seg_nrrd_writer import write_seg_nrrd


def write_scene_files(directory: Path, name: str, scan: Volume, contours: Contours) -> dict[str, Path]:
    files = {"scan": directory / f"{name}.nrrd"}
    write_array(files["scan"], scan.array, scan.grid, compress=False)
    if contours:
        files["contours"] = directory / f"{name}.seg.nrrd"
        appearances = {key: get_appearance(key) for key in contours}
        write_seg_nrrd(files["contours"], contours, scan.grid, appearances, crop=True)
    return files
