"""Damaged copies of good files must be read, or refused with an `InputError`.

scripts/check-faults raises SEGRELY_FUZZ_ROUNDS.
"""

import gzip
import json
import os
import random
import re
import struct

import nibabel as nib
import numpy as np
import pytest

from segrely import app
from segrely.app.pipeline.predict import predict_folder
from segrely.core.cases.case_files import CaseFiles
from segrely.core.errors import InputError
from segrely.core.image.formats import read_grid
from segrely.core.runtime.outputs import OutputFolder
from segrely.core.task import datasets
from segrely.core.task.brats import BRATS
from segrely.core.task.labels import read_reference
from segrely.core.task.schemes import BRATS2023
from segrely.prep.intake.inspection import inspect_case
from segrely.prep.intake.search import find_cases
from segrely.schemas.cohort.site_files import read_cohort
from segrely.schemas.predictions.folder import PredictionFolder
from segrely.schemas.predictions.map_files import read_map
from segrely.schemas.prepared import read_index
from segrely.schemas.study import load_study
from tests.tiny import AFFINE, CountingModel, arrays, write_case, write_cohort

ROUNDS = int(os.environ.get("SEGRELY_FUZZ_ROUNDS", 30))
NUMBERS = [
    *(struct.pack("<f", value) for value in (np.nan, np.inf, -1, 0, 1e30, 1e-40, 3e38)),
    *(struct.pack("<h", value) for value in (-1, 0, 1, 4, 7, 32, 128, 1536, 32767)),
]
WORDS = [
    *(b"\0", b"\xff\xfe", b'"', b"\r", b"\n", b"\t", b",", b";", b": ", b"- ", b"[", b"{", b"}"),
    *(b"&a ", b"*a", b"<<: ", b"? ", b"!!bool ", b"!!set ", b"!!float ", b"!!timestamp ", b"---\n"),
    *(b"null", b"true", b"[]", b"{}", b"-1", b"1e999", b"NaN", b".nan", b"2024-13-45", b"9" * 30),
    *("²".encode(), b'"\\ud800"', b'"\\u0000"', b"1.0", b'""'),
]


def damaged_text(content, draw):
    pieces = re.findall(rb'"[^"]*"|[\w.-]+|.', content, re.DOTALL)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(pieces))
        pieces[at : at + draw.choice([0, 1, 1, 1, 4])] = [draw.choice(draw.choice([WORDS, pieces]))]
    return b"".join(pieces)


def damaged_nifti(content, draw):
    def overwrite(content, reach):
        piece = draw.choice([*NUMBERS, draw.randbytes(1), draw.randbytes(4)])
        at = draw.randrange(0, reach, len(piece))
        return content[:at] + piece + content[at + len(piece) :]

    for _ in range(draw.randint(1, 3)):
        content = overwrite(content, draw.choice([130, 130, 540, len(content)]))
    if draw.random() < 0.3:
        content = gzip.compress(content, 1)
        content = overwrite(content, draw.choice([12, len(content)]))
    return content[: draw.randrange(len(content))] if draw.random() < 0.1 else content


def fuzz(path, damage, read):
    good, refusals = path.read_bytes(), []
    read()
    for seed in range(ROUNDS):
        path.write_bytes(damage(good, random.Random(seed)))
        try:
            read()
        except InputError as error:
            refusals.append(error)
        except Exception as error:
            error.add_note(f"seed {seed}: {path.read_bytes()[:600]}")
            raise
    assert refusals
    assert all(error.source and error.fix and 0 < len(error.cause) < 2000 for error in refusals)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("role", ["t1n", "t2f", "seg", "map"])
def test_nifti(tmp_path, kind, role):
    paths = write_case(tmp_path, "P-{}.nii")
    grid, path = read_grid(paths["seg"]), paths.get(role, paths["t1n"])
    values = arrays().get(role, arrays()["seg"] / 3)
    nib.save(kind(values.astype(np.int16 if role == "t1n" else np.float32), AFFINE), path)

    def read():
        if role == "map":
            return read_map(path, grid, paths["seg"])
        if role == "seg":
            read_reference(path, BRATS2023)
        for problem in inspect_case(CaseFiles("P", paths, BRATS), None).problems:
            raise problem

    fuzz(path, damaged_nifti, read)


DATASET = {
    "channel_names": dict(enumerate(["T1", "T1ce", "T2", "Flair"])),
    "labels": {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3},
}


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        (
            "site.yaml",
            "scheme: core=2,oedema=3,enhancing=1\nmin_cases: 6\npatterns: {t1n: '*_a', seg: b}\n",
            lambda path: find_cases(path.parent, BRATS, references="unread").complete_cases(),
        ),
        (
            "study.yaml",
            "preset: quick\nconditions: [noise-0.1, blur-1.0]\nseed: 3\npredictors:\n- tta-8\n",
            load_study,
        ),
        (
            "cohort.csv",
            'case,patient,population,group\nA,"P 1",met,x\n007,P2,,y\n',
            lambda path: read_cohort([path.parent], ["A", "007"], BRATS),
        ),
        (
            "dataset.json",
            json.dumps(DATASET),
            lambda path: (datasets.scheme_of(path), datasets.channels_of(path)),
        ),
    ],
    ids=["site", "study", "cohort", "dataset"],
)
def test_what_people_type(tmp_path, name, text, read):
    write_case(tmp_path, "P_{}.nii", endings=("a", "t1c", "t2w", "t2f"))
    (tmp_path / name).write_text(text)
    fuzz(tmp_path / name, damaged_text, lambda: read(tmp_path / name))


@pytest.mark.parametrize("name", ["samples.csv", "preparation.json", ".written.json"])
def test_prepared_labels(tmp_path, name):
    labels = app.prepare(write_cohort(tmp_path / "raw", 1), out=tmp_path / "site", study="quick")
    labels /= "labels"
    journal = OutputFolder(labels, ".written.json")
    fuzz(labels / name, damaged_text, lambda: (journal.written(), read_index(labels)))


def test_manifest(tmp_path):
    out = tmp_path / "out"
    predict_folder(write_cohort(tmp_path / "raw", 1), out, CountingModel(), task=BRATS)
    fuzz(
        out / "maps/manifest.json",
        damaged_text,
        lambda: PredictionFolder(out, ["single"], None, BRATS),
    )
