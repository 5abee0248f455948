"""Native libraries that the worker threads share."""

import ast
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import SimpleITK as sitk

from pca_synth.cohort.discovery import find_cases
from pca_synth.geometry.grid import Grid
from pca_synth.io import itk
from pca_synth.io.images import ImageFile, write_array
from tiny_cases import SHAPE

GRID = Grid.from_shape((5, 6, 7), (2.0, 1.0, 1.5))
EXTENSIONS = ["nii", "nii.gz", "nrrd", "mha"]


def test_no_two_threads_are_in_itk_at_once(tmp_path, monkeypatch):
    active_threads, concurrency = set(), []

    def record_concurrency(function):
        def call(*arguments, **options):
            active_threads.add(threading.get_ident())
            time.sleep(0.005)
            concurrency.append(len(active_threads))
            active_threads.discard(threading.get_ident())
            return function(*arguments, **options)

        return call

    for owner, name in [(sitk, "ReadImage"), (sitk, "WriteImage"), (sitk.ImageFileReader, "ReadImageInformation")]:
        monkeypatch.setattr(owner, name, record_concurrency(getattr(owner, name)))

    def write_and_read(extension):
        for _ in range(3):
            write_array(tmp_path / f"image.{extension}", np.ones((*GRID.shape, 2), np.uint8), GRID)
            ImageFile(tmp_path / f"image.{extension}").read_voxels()

    threads = [threading.Thread(target=write_and_read, args=(extension,)) for extension in EXTENSIONS]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert concurrency == [1] * 30


@pytest.mark.parametrize("extension", ["nii.gz", "nrrd", "mha"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.int64, np.float32, np.float64])
def test_compressed_voxels_are_decoded_outside_itk_to_the_same_values(tmp_path, monkeypatch, extension, dtype):
    array, path = np.random.default_rng(0).uniform(0, 120, GRID.shape).astype(dtype), tmp_path / f"image.{extension}"
    write_array(path, array, GRID)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)), array)
    file = ImageFile(path)
    monkeypatch.setattr(itk, "sitk", None)
    decoded = file.read_voxels()[..., 0]
    assert decoded.dtype == dtype and decoded.flags.writeable and np.array_equal(decoded, array)


def test_reading_images_never_enters_the_ast_parser(tiny, monkeypatch):
    """In Python 3.11, two threads inside it can raise SystemError."""
    (case, *_), calls = find_cases(tiny / "contoured"), []
    monkeypatch.setattr(ast, "literal_eval", lambda text: calls.append(text) or 1)
    assert case.read_scan().grid.shape == SHAPE and not calls


def test_network_kernels_keep_the_thread_count_of_torch():
    code = (
        "import torch; from pca_synth.networks.convolution import Convolution2d; torch.set_num_threads(2);"
        "Convolution2d(16, 16, 3, padding=1)(torch.zeros(4, 16, 64, 64));"
        "import numba; print(numba.get_num_threads(), torch.get_num_threads())"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"NUMBA_NUM_THREADS": "5"})
    assert output.split() == [b"2", b"2"]
