"""Findings that would spoil the numbers stop a run, until site.yaml accepts them."""

import json
import re
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from segrely import app
from segrely.app.cubes import tasks
from segrely.app.pipeline.label_sets import open_labels
from segrely.app.pipeline.options import cohort_and_study
from segrely.core.cases.quality import SWAPPED_SCANS, QualityWarning, refusals
from segrely.core.errors import InputError
from segrely.core.image.foreground import cropped
from segrely.core.task.brats import BRATS
from segrely.core.task.schemes import BRATS2023, MSD
from segrely.prep.corruptions.corrupter import Corrupter
from segrely.prep.intake.cohort import RawCohort, examine_cohort
from segrely.prep.phantoms import make_phantom
from segrely.schemas.cohort.site_files import read_cohort
from segrely.schemas.conditions import CORRUPTION_KINDS, FLOOR_KINDS, parse_condition
from tests.core.image.test_formats import converted, from_slicer
from tests.helpers import DEMO_ENSEMBLE, file_bytes, open_cohort, rewrite, save
from tests.tiny import AFFINE, ROLES, arrays, write_case, write_cohort


@pytest.fixture
def raw(tmp_path):
    return write_cohort(tmp_path / "raw")


def file_of(case, role):
    return case / f"{case.name}-{role}.nii.gz"


def swap(case, roles=("t1n", "t2f")):
    first, second = (file_of(case, role) for role in roles)
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content)


def changed(roles, change):
    return lambda case: [rewrite(file_of(case, role), change) for role in roles]


def with_header(qform, sform):
    def change(case):
        for path in case.iterdir():
            image = nib.Nifti1Image(np.asarray(nib.load(path).dataobj), None)
            image.header.set_zooms((8, 8, 8))
            image.set_sform(sform, int(sform is not None))
            image.set_qform(qform, int(qform is not None))
            nib.save(image, path)

    return change


def automatic(case):
    file_of(case, "seg").rename(case / f"{case.name}_automated_approx_segm.nii.gz")


def scaled(factor):
    affine = np.diag([factor] * 3 + [1]) @ AFFINE
    return with_header(affine, affine)


def z_score(scan):
    foreground = scan != 0
    return np.where(
        foreground, (scan - scan[foreground].mean()) / scan[foreground].std(), 0
    ).astype(np.float32)


GUESSED = [
    ("swapped_scans", swap),
    ("swapped_scans", lambda case: swap(case, ("t2w", "t1c"))),
    ("swapped_scans", lambda c: save(file_of(c, "t2f"), 2 * read(file_of(c, "t2w")), AFFINE)),
    ("skull", changed(ROLES[:4], lambda scan: scan + 5)),
    ("misplaced_references", changed(["seg"], lambda labels: labels[::-1])),
    ("binary_references", changed(["seg"], lambda labels: (labels > 0).astype(np.uint8))),
]
EVIDENT = [
    ("automatic_references", automatic),
    ("voxel_size", scaled(0.01)),
    ("voxel_size", scaled(10)),
    ("orientation", with_header(None, None)),
    ("orientation", with_header(np.diag([8.0, 8, 8, 1]), AFFINE)),
]


def read(path):
    return np.asarray(nib.load(path).dataobj)


def follow_the_advice(run, folder, kind):
    with pytest.raises(InputError, match=rf"`accept: \[[^`]*{kind}[^`]*\]`.*site\.yaml") as stop:
        run()
    with (folder / "site.yaml").open("a") as file:
        file.write("\n" + re.search(r"`(accept: .*?)`", str(stop.value))[1])
    return run()


@pytest.mark.parametrize(("kind", "spoil"), GUESSED)
def test_a_guess_in_most_cases_stops_and_cannot_be_skipped(raw, kind, spoil):
    spoil(raw / "P0")
    assert len(open_cohort(raw)) == 3
    spoil(raw / "P1")
    spoil(raw / "P2")
    assert len(follow_the_advice(lambda: open_cohort(raw, skip_bad=True), raw, kind)) == 3
    assert examine_cohort(RawCohort(raw, task=BRATS), 1).doubtful_cases >= 2


@pytest.mark.parametrize(
    ("found", "cases", "stops"),
    [(1, 1, True), (1, 2, False), (2, 3, True), (2, 5, False), (3, 12, True), (3, 13, False)],
)
def test_how_many_guesses_stop_a_run(tmp_path, found, cases, stops):
    warning = QualityWarning(SWAPPED_SCANS, tmp_path, "", "")
    by_case = {str(n): [warning] * 2 * (n < found) for n in range(cases)}
    assert len(refusals(by_case, ["skull"])) == stops


@pytest.mark.parametrize(("kind", "spoil"), EVIDENT)
def test_one_evident_fault_stops_or_is_skipped(raw, kind, spoil):
    (raw / "site.yaml").write_text("scheme: brats2023")
    spoil(raw / "P1")
    assert [case.info.case for case in open_cohort(raw, skip_bad=True)] == ["P0", "P2"]
    assert len(follow_the_advice(lambda: open_cohort(raw), raw, kind)) == 3
    assert len(open_cohort(raw, skip_bad=True)) == 3


def test_the_line_keeps_what_is_accepted_and_a_misspelt_finding_is_refused(raw):
    for case in raw.iterdir():
        swap(case)
    (raw / "site.yaml").write_text("accept: [Skull]")
    with pytest.raises(InputError, match=r"`accept: \[skull, swapped_scans\]`"):
        open_cohort(raw)
    (raw / "site.yaml").write_text("accept: [swaped_scans]")
    with pytest.raises(InputError, match="Did you mean 'swapped_scans'"):
        open_cohort(raw)


def prep_cube(raw, out):
    out.with_name("study.yaml").write_text("preset: clean")
    tasks.prepare(
        data_path=raw,
        labels_path=raw,
        parameters_file=out.with_name("study.yaml"),
        output_path=out / "data",
        output_labels_path=out / "labels",
        report_file=out.with_name("report.yaml"),
    )


def masks_for(raw):
    for number in range(3):
        save(raw.with_name("masks") / f"P{number}.nii.gz", arrays(number)["seg"], AFFINE)
    return raw.with_name("masks")


COMMANDS = {
    "check": lambda raw, out: app.check(raw, workers=1),
    "prepare": lambda raw, out: app.prepare(raw, out=out, workers=1),
    "prep cube": prep_cube,
    "study": lambda raw, out: app.study(raw, models=DEMO_ENSEMBLE, out=out, device="cpu"),
    "train": lambda raw, out: app.train(raw, out=out, recipe="tiny", device="cpu"),
    "evaluate": lambda raw, out: app.evaluate(masks_for(raw), labels=raw, out=out, workers=1),
}


@pytest.mark.parametrize(("kind", "spoil"), [GUESSED[0], EVIDENT[0]])
@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_stops(raw, tmp_path, command, kind, spoil):
    for case in list(raw.iterdir()):
        spoil(case)
    (raw / "site.yaml").write_text("scheme: brats2023")
    with pytest.raises(InputError, match=rf"accept: \[{kind}\]"):
        COMMANDS[command](raw, tmp_path / "out")
    assert not list(tmp_path.glob("out/**/*.*[vz]"))


def test_the_prep_cube_and_plain_references_count_what_is_accepted(raw, tmp_path):
    for case in raw.iterdir():
        swap(case)
    follow_the_advice(lambda: prep_cube(raw, tmp_path / "out"), raw, "swapped_scans")
    assert [open_labels(f, None, None, BRATS).doubtful_cases for f in (raw, tmp_path / "out")] == [
        3,
        3,
    ]


@pytest.mark.parametrize(
    ("name", "is_automatic"),
    [
        ("P0_automated_approx_segm", True),
        ("P0_GlistrBoost", True),
        ("P0_auto_seg", True),
        ("P0_pred_seg", True),
        ("predictions/P0", True),
        ("automated_segm/P0", True),
        ("auto_masks/P0/seg", True),
        ("P0_GlistrBoost_ManuallyCorrected", False),
        ("P0_semi-automatic_seg", False),
        ("PRED-0_seg", False),
        ("autopet_0_seg", False),
        ("predictions/truth/P0", False),
    ],
)
@pytest.mark.parametrize("as_folder", [True, False])
def test_score_refuses_an_automatic_reference(tmp_path, name, is_automatic, as_folder):
    reference = save(tmp_path / "cohort" / f"{name}.nii.gz", arrays()["seg"], AFFINE)
    case = re.sub(r"_(GlistrBoost|automated|seg).*", "", re.search(r"[^/]*0[^/]*", name)[0])
    mask = save(tmp_path / "masks" / f"{case}.nii.gz", arrays()["seg"], AFFINE)
    folder = reference.parent

    def score():
        given = (folder, mask.parent) if as_folder else (reference, mask)
        found = app.score(*given, scheme="brats2023", workers=1)
        return found["cases"][0]["dice"] if as_folder else found["WT"]["dice"]

    dice = follow_the_advice(score, folder, "automatic_references") if is_automatic else score()
    assert dice == 1


def test_a_folder_of_predictions_is_no_reference(raw):
    (masks_for(raw) / "predict_from_raw_data_args.json").write_text("{}")
    with pytest.raises(InputError, match="automatic mask"):
        open_cohort(raw, labels=masks_for(raw), scheme=BRATS2023)


def test_a_corrected_mask_is_not_passed_over(raw):
    save(raw / "P1/P1_corrected_seg.nii.gz", arrays(5)["seg"], AFFINE)
    with pytest.raises(InputError, match="P1 has a second reference"):
        open_cohort(raw)


def test_a_mask_in_another_format_is_passed_over_only_if_it_is_the_same(raw):
    reference = file_of(raw / "P1", "seg")
    converted(reference, ".nrrd")
    save(reference, arrays(1)["seg"], AFFINE)
    assert len(open_cohort(raw)) == 3
    rewrite(reference, lambda labels: labels * (labels != 1))
    with pytest.raises(InputError, match="P1 has a second reference"):
        open_cohort(raw)


def test_labels_whose_names_tell_no_tissue_need_a_scheme(tmp_path):
    write_case(tmp_path / "slicer", "P0-{}.nii.gz", seg=None)
    segments = [(name, 0, value) for value, name in enumerate(("rot", "gelb", "blau"), 1)]
    from_slicer(tmp_path / "slicer/P0-seg.nrrd", [arrays()["seg"]], segments)
    write_case(tmp_path / "described", "HGG/P0/P0-{}.nii.gz")
    labels = {"background": 0, "a": 1, "b": 2, "c": 3}
    (tmp_path / "described/dataset.json").write_text(json.dumps({"labels": labels}))
    for root in (tmp_path / "slicer", tmp_path / "described"):
        with pytest.raises(InputError, match="--scheme"):
            open_cohort(root, skip_bad=True)
        assert open_cohort(root, scheme=MSD)[0].scheme == MSD
    (tmp_path / "described/dataset.json").rename(tmp_path / "described/HGG/dataset.json")
    with pytest.raises(InputError, match="--scheme"):
        open_cohort(tmp_path / "described")


def test_a_study_whose_labels_have_other_names_than_the_sites_stops(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    (raw / "task.yaml").write_text("channels: [CT]\nlabels: {spleen: 1}")
    (tmp_path / "liver.yaml").write_text("channels: [CT]\nlabels: {liver: 1}")
    (study := tmp_path / "study.yaml").write_text("task: liver.yaml")
    assert cohort_and_study(raw, task=tmp_path / "liver.yaml")[1].regions == ("liver",)
    settle = lambda: cohort_and_study(raw, study=study)  # noqa: E731
    assert follow_the_advice(settle, raw, "other_task_names")[1].regions == ("liver",)


@pytest.mark.parametrize("names", [("A_2020", "A_2021"), ("P7_2020-01-02", "P7_2021-03-04")])
def test_names_that_differ_in_a_date_need_their_patients(tmp_path, names):
    for number, name in enumerate(names):
        write_case(tmp_path, f"{name}-{{}}.nii", number)
    cases = follow_the_advice(lambda: open_cohort(tmp_path), tmp_path, "dated_names")
    assert tuple(case.info.patient for case in cases) == names
    (tmp_path / "site.yaml").unlink()
    (tmp_path / "cohort.csv").write_text("case,patient\n" + "".join(f"{n},x\n" for n in names))
    assert {case.info.patient for case in open_cohort(tmp_path)} == {"x"}


@pytest.mark.parametrize(
    "names",
    [
        ("case_1899", "case_1900", "case_1901"),
        ("id_20014567", "id_20019876"),
        ("sub-1_ses-2020", "sub-1_ses-2021"),
        ("A_2020", "B_2020"),
    ],
)
def test_numbers_and_known_visits_are_no_dates(tmp_path, names):
    assert len(read_cohort([tmp_path], names, BRATS)) == len(names)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("case,patient\nA,1\nB,1\nC2,1", "C2 match no case, and the cases C have no row"),
        ("case,MRN\nA,1\nB,1\nC,2", "Name it `patient`"),
        ("case,participant_id\nA,1\nB,1\nC,2", "Name it `patient`"),
        ("case,population\nA,met\nB,met", "count as one: C"),
        ("case,patient\nA,1\nB,1\nC,2\nD,3", None),
        ("case,patient_age,mrn\nA,1,1\nB,1,2\nC,2,3", None),
    ],
)
def test_a_cohort_file_that_would_lose_a_patient_or_a_population(tmp_path, text, cause):
    (tmp_path / "cohort.csv").write_text(text)
    if cause is None:
        assert len(read_cohort([tmp_path], "ABC", BRATS)) == 3
        return
    with pytest.raises(InputError, match=cause):
        read_cohort([tmp_path], "ABC", BRATS)


@pytest.mark.parametrize("kind", [n for n, kind in CORRUPTION_KINDS.items() if kind.suits_scans])
def test_the_floor_changes_the_voxels_of_the_listed_kinds_alone(kind):
    scans = [replace(s, stored=z_score(s.values())) for s in make_phantom(1, 0, spacing_mm=8).scans]
    level = {"missing": "t1c", "thick": 20}.get(kind, 0.8)
    first, second = (
        Corrupter(scans, cropped(scans), seed=0, version=1, floors=floors, task=BRATS)
        .on_grid(parse_condition(f"{kind}-{level}"))[0][1]
        .values()
        for floors in (True, False)
    )
    assert np.allclose(first, second, atol=1e-3) == (kind not in FLOOR_KINDS)


@pytest.mark.parametrize(
    ("study", "stops"),
    [
        ("preset: paper", True),
        ("preset: quick\ncorruptions_version: 1", True),
        ("conditions: [blur-1.0]", True),
        ("preset: quick", False),
        ("conditions: [noise-0.1, gamma-0.8]", False),
    ],
)
def test_z_scored_scans_stop_under_a_hash_of_two_meanings(tmp_path, study, stops):
    raw, path = write_cohort(tmp_path / "raw", 2), tmp_path / "study.yaml"
    rewrite(file_of(raw / "P1", "t2w"), z_score)
    path.write_text(study)

    def prepare():
        return app.prepare(raw, out=tmp_path / "site", study=path, workers=1)

    if stops:
        with pytest.raises(InputError, match="P1 centre on 0"):
            app.check(raw, study=path)
        with pytest.raises(InputError, match="P1 centre on 0"):
            app.study(raw, models=DEMO_ENSEMBLE, out=tmp_path / "out", study=path, device="cpu")
    site = follow_the_advice(prepare, raw, "z_scored_scans") if stops else prepare()
    # A stored site goes on without the line.
    before = file_bytes(site)
    (raw / "site.yaml").unlink(missing_ok=True)
    shutil.rmtree(min((site / "data").iterdir()))
    assert file_bytes(prepare()) == before
