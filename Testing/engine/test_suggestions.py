"""Suggesting scans to contour."""

import shutil

import numpy as np
import SimpleITK as sitk

import pca_synth
from pca_synth.inference.segmenter import Segmenter
from pca_synth.pipeline import suggest
from pca_synth.shape.selection import choose_representatives
from support import assert_input_error, get_messages, hash_files, read_rows, run_cli
from tiny_cases import write_case

# Two clusters, whose centres are at the indices 1 and 5, and an outlier.
POINTS = np.array([[-1], [0], [1], [9], [9.5], [10], [10.5], [11], [40.0]])


def choose_indices(count, covered=(), needs=1.0, patients=range(9)):
    choices = choose_representatives(POINTS, count, covered, np.ones(9) * needs, list(patients), np.ones(9, bool))
    return [choice.index for choice in choices]


def test_choices_are_typical_and_cover_the_clusters():
    first, second = choose_indices(2)
    assert first in (3, 4, 5) and second in (0, 1, 2)
    assert choose_indices(1, covered=[5])[0] in (0, 1, 2)
    assert choose_indices(1, needs=np.array([1] * 3 + [0.1] * 6))[0] in (0, 1, 2)
    assert len(choose_indices(5, patients=[0] * 3 + [1] * 6)) == 2


def test_broken_foreign_and_repeated_scans_are_never_suggested(tmp_path, events):
    scans = tmp_path / "scans"
    for seed in range(30, 36):
        write_case(scans / f"s{seed}", seed, structures=())
    shutil.copytree(scans / "s30", scans / "copy")
    write_case(scans / "mr", 36, structures=(), transform_image=lambda image: sitk.Maximum(image + 900, 0))
    (write_case(scans / "broken", 37, structures=()) / "ct.nii.gz").write_bytes(b"truncated")
    (scans / "patients.csv").write_text("case,patient\ns31,A\ns32,A\n")
    names = [each.case for each in pca_synth.suggest_cases(scans, tmp_path / "out", count=9)]
    assert sorted(names)[-3:] == ["s33", "s34", "s35"] and len(names) == 5 and not {"mr", "broken"} & set(names)
    assert any("Only 5" in message for message in get_messages(events, "warning"))
    assert run_cli("suggest", scans, "--count", 2, "--out", tmp_path / "out").exit_code == 0
    rows = read_rows(tmp_path / "out/suggestions.csv")
    assert [list(row) for row in rows] == [["rank", "case", "reason"]] * 2 and "nearest match" in rows[0]["reason"]


def test_project_excludes_its_test_and_contoured_patients(tiny_project, tiny, tmp_path):
    write_case(tiny / "population/renamed", 20, structures=(), transform_image=lambda image: image[:, :, 1:])
    shutil.copytree(tiny / "contoured/c0", tiny / "population/again")
    before = hash_files(tiny_project)
    suggestions = pca_synth.suggest_cases(tiny / "population", tmp_path / "out", count=5, project=tiny_project)
    assert sorted(each.case for each in suggestions) == ["p10", "p11", "p12"]
    assert "estimated Dice" in suggestions[0].reason and hash_files(tiny_project) == before
    assert "test patients" in assert_input_error(
        "suggest", tiny / "test", "--project", tiny_project, "--out", tmp_path / "o"
    )


def test_only_a_shortlist_is_segmented(tiny_project, tmp_path, monkeypatch):
    for seed in range(30, 37):
        write_case(tmp_path / f"scans/s{seed}", seed, structures=())
    calls, segment = [], Segmenter.segment
    monkeypatch.setattr(Segmenter, "segment", lambda *arguments: calls.append(1) or segment(*arguments))
    monkeypatch.setattr(suggest, "MIN_SHORTLIST_SIZE", 2)
    (suggestion,) = pca_synth.suggest_cases(tmp_path / "scans", tmp_path / "out", count=1, project=tiny_project)
    assert len(calls) == suggest.SHORTLIST_FACTOR and "estimated Dice" in suggestion.reason
