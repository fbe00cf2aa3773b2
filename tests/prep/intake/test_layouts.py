"""One case, saved in each ordinary way, gives the same voxels and scores."""

import gzip
import json
import shutil
import unicodedata

import nibabel as nib
import numpy as np
import pytest

from segrely.core.errors import InputError
from segrely.core.task.brats import BRATS
from segrely.core.task.schemes import BRATS2023
from segrely.metrics.scores.segmentation import segmentation_scores
from segrely.prep.intake.search import find_cases
from tests.helpers import open_cohort, reorient, save
from tests.tiny import AFFINE, ROLES, arrays, write_case

OLD = ("t1", "t1ce", "t2", "flair", "seg")
AS_2021, AS_MSD, AS_PED = (0, 1, 2, 4), (0, 2, 1, 3), (0, 2, 4, 1)
CLEAN = "P/P-{}.nii.gz"


def relabelled(values):
    return np.array(values, np.uint8)[arrays()["seg"]]


def scores(flair, reference):
    predicted = np.digitize(flair / flair.max(), (0.7, 0.8, 0.9)).astype(np.uint8)
    return repr(segmentation_scores(reference, predicted, spacing_mm=(8, 8, 8)))


def assert_same(root, name, *, step=0, **options):
    (raw_case,) = open_cohort(root, **options)
    case, expected = raw_case.load(), arrays()
    assert raw_case.info.case == name
    for role, volume in zip(ROLES, (*case.scans, case.reference), strict=True):
        np.testing.assert_allclose(volume.values(), expected[role], rtol=0, atol=step)
        np.testing.assert_allclose(volume.grid.affine, AFFINE, atol=1e-4)
    np.testing.assert_array_equal(
        case.crop.foreground.on_grid(case.crop.grid.shape), expected["t2f"] != 0
    )
    found = scores(np.rint(case.scans[3].values()), case.reference.stored)
    assert found == scores(expected["t2f"].astype(np.float32), expected["seg"])
    return raw_case


@pytest.mark.parametrize(
    ("name", "template", "endings", "labels"),
    [
        ("Brats18_CBICA_ABM_1", "HGG/@/@_{}.nii.gz", OLD, AS_2021),
        ("BraTS20_Training_001", "a/b/@/@_{}.nii", OLD, AS_2021),
        ("BraTS2021_00006", "@/@_{}.nii/00000057_brain.nii", OLD, AS_2021),
        ("BraTS2021_00006", "@/nifti/{}.nii.gz", OLD, AS_2021),
        ("BraTS-GoAT-00000", "@-{}.nii.gz", ROLES, None),
        ("BraTS-GLI-00000-000", "@/BRATS-GLI-00000-000-{}.NII.GZ", map(str.upper, ROLES), None),
        ("BraTS-PED-00001-000", "@/@-{}.nii.gz", ROLES, AS_PED),
        ("site7", "@/@_{}.nii.gz", [*(f"brain_{e}" for e in OLD[:4]), "final_seg"], AS_2021),
        ("UPENN-GBM-00002_11", "@/@_{}.nii.gz", ("T1", "T1GD", "T2", "FLAIR", "segm"), AS_2021),
        ("Zoë Müller", "my scans/@/@-{}.nii.gz", ROLES, None),
    ],
)
def test_the_editions_are_read_with_their_own_labels(tmp_path, name, template, endings, labels):
    spelled = template.replace("@", unicodedata.normalize("NFD", name))
    write_case(tmp_path, spelled, endings=list(endings), seg=relabelled(labels or range(4)))
    assert_same(tmp_path, name)


@pytest.mark.parametrize(
    ("name", "template", "endings"),
    [
        ("P 1", "P 1/{}.nii.gz", OLD),
        ("P1", "extra/P1/MRI/{}.nii", ("T1", "T1CE", "T2", "FLAIR", "GT")),
        ("P1", "{}.nii", [*(f"images/P1/{e}" for e in OLD[:4]), "labels/P1/seg"]),
        ("P1", "P1/P1 {}.nii", ("T1", "T1_post", "T2", "T2_FLAIR", "gt")),
        (
            "sub-01_ses-2",
            "sub-01/ses-2/anat/sub-01_ses-2_{}.nii.gz",
            ("run-1_T1w", "ce-gad_T1w", "T2w", "acq-3d_FLAIR", "desc-tumor_mask"),
        ),
    ],
)
def test_plain_and_bids_names_are_read(tmp_path, name, template, endings):
    write_case(tmp_path, template, endings=endings)
    save(tmp_path / "derivatives/sub-01_ses-2_desc-brain_mask.nii", arrays()["t1n"], AFFINE)
    with pytest.raises(InputError, match="ambiguous"):
        open_cohort(tmp_path, skip_bad=True)
    assert assert_same(tmp_path, name, scheme=BRATS2023).info.patient == name.partition("_")[0]


@pytest.mark.parametrize(
    ("folders", "names"),
    [(["A/preop", "B/preop"], ["A", "B"]), (["A/1", "A/2", "B/1"], ["A_1", "A_2", "B_1"])],
)
def test_folders_name_plain_cases_and_pair_them_with_their_references(tmp_path, folders, names):
    for number, folder in enumerate(folders):
        write_case(tmp_path / "raw", f"{folder}/{{}}.nii", number, (*OLD[:4], None))
        save(tmp_path / "truth" / folder / "gt.nii", arrays(number)["seg"], AFFINE)
    cases = open_cohort(tmp_path / "raw", labels=tmp_path / "truth", scheme=BRATS2023)
    assert [case.info.case for case in cases] == names
    assert [
        files.name
        for files in find_cases(tmp_path / "truth", BRATS, references="alone").complete_cases()
    ] == names
    for number, case in enumerate(cases):
        np.testing.assert_array_equal(case.load().reference.stored, arrays(number)["seg"])


def test_the_usual_files_win_over_those_that_ucsf_and_upenn_add(tmp_path):
    name = "UCSF-PDGM-0033"
    template = f"{name}_nifti/{name}_{{}}.nii.gz"
    usual = ("T1", "T1c", "T2", "FLAIR", "tumor_segmentation")
    write_case(tmp_path, template, endings=usual, seg=relabelled(AS_2021))
    write_case(tmp_path, template, 1, [*(f"{e}_bias" for e in usual[:4]), "automated_approx_segm"])
    write_case(
        tmp_path, template, 1, ["brain_segmentation", "brain_parenchyma_segmentation", "ADC"]
    )
    assert_same(tmp_path, name)


def test_a_misnamed_reference_is_adopted_unless_it_is_another_cases(tmp_path, caplog):
    name = "BraTS20_Training_355"
    paths = write_case(tmp_path, f"{name}/{name}_{{}}.nii", endings=OLD, seg=relabelled(AS_2021))
    odd = paths["seg"].rename(tmp_path / name / "W39_1998.09.19_Segm.nii")
    assert_same(tmp_path, name)
    assert "taken for the reference" in caplog.text
    odd.rename(tmp_path / name / "BraTS20_Training_356_seg.nii")
    with pytest.raises(InputError, match="355 has no reference"):
        assert_same(tmp_path, name)


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        ({"whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]}, AS_MSD),
        ({"ET": 1, "NET": 2, "CC": 3, "ED": 4}, AS_PED),
    ],
)
def test_nnunet_raw_follows_dataset_json_and_not_the_cases_name(tmp_path, labels, values):
    name = "BraTS2021_00006"
    endings = [*(f"imagesTr/{name}_000{n}" for n in (1, 0, 3, 2)), f"labelsTr/{name}"]
    write_case(tmp_path, "{}.nii.gz", endings=endings, seg=relabelled(values))
    with pytest.raises(InputError, match=r"no dataset\.json"):
        assert_same(tmp_path, name)
    channels = dict(enumerate(["T1ce", "T1", "Flair", "T2"]))
    dataset = {"channel_names": channels, "labels": {"background": 0, **labels}}
    (tmp_path / "dataset.json").write_text(json.dumps(dataset))
    assert_same(tmp_path, name)
    assert_same(tmp_path / "imagesTr", name, labels=tmp_path / "labelsTr")


def test_the_decathlon_is_read_without_its_unlabelled_test_set(tmp_path, caplog):
    stack = np.stack([arrays()[c] for c in ("t2f", "t1n", "t1c", "t2w")], axis=-1)
    for name in ("imagesTr/BRATS_001", "imagesTs/BRATS_485"):
        reorient(save(tmp_path / f"{name}.nii.gz", stack.astype(np.float32), AFFINE), "RAS")
    save(tmp_path / "labelsTr/BRATS_001.nii.gz", relabelled(AS_MSD), AFFINE)
    assert_same(tmp_path, "BRATS_001")
    assert "have no references, and are left out" in caplog.text
    dataset = {
        "modality": dict(enumerate(["FLAIR", "T1w", "t1gd", "T2w"])),
        "labels": dict(
            enumerate(["background", "edema", "non-enhancing tumor", "enhancing tumour"])
        ),
    }
    (tmp_path / "dataset.json").write_text(json.dumps(dataset))
    assert assert_same(tmp_path, "BRATS_001").scheme.name == "msd"


def test_a_site_gives_its_own_patterns(tmp_path):
    write_case(tmp_path, "P_{}.nii", endings=("mprage", "mprage_km", "t2", "tirm_3", "drawn"))
    (tmp_path / "site.yaml").write_text(
        "Scheme: BraTS2023\npatterns: {t1n: '*_mprage', t1c: '{case}_mprage_km.nii', "
        "t2f: '*_tirm_*', seg: '*_drawn'}"
    )
    assert_same(tmp_path, "P")


def resaved(kind=nib.Nifti1Image, order="<", dtype="f4", change=lambda values: values):
    def vary(path):
        values = change(nib.load(path).get_fdata())
        image = kind(values, AFFINE, kind.header_class(endianness=order))
        image.set_data_dtype(dtype)
        nib.save(image, path)

    return vary


def with_a_slope(path):
    image = nib.Nifti1Image(np.asarray(nib.load(path).dataobj).astype(np.int32) * 4 + 8, AFFINE)
    image.header.set_slope_inter(0.25, -2)
    nib.save(image, path)


def in_gzip_members(path):
    content = gzip.decompress(path.read_bytes())
    with path.open("wb") as file:
        for start in range(0, len(content), 4000):
            with gzip.GzipFile("scan.nii", "wb", 9, file, mtime=1e9) as member:
                member.write(content[start : start + 4000])
        file.write(bytes(512))


def behind_a_link(path):
    path.symlink_to(path.rename(path.parents[2] / path.name))


def among_strays(path):
    for name in (f"._{path.name}", "Thumbs.db", "notes.txt", f"{path.name}.md5", "1.dcm"):
        (path.parent / name).write_text("stray")
    shutil.copy(path, path.with_name(path.name.replace(".nii", " - Copy.nii")))
    (path.parent / f"{path.name}.txt").symlink_to("nowhere")


VARIATIONS = {
    "NIfTI-2": resaved(nib.Nifti2Image),
    "big-endian": resaved(order=">", dtype="f8"),
    "trailing axis": resaved(change=lambda values: values[..., None]),
    "slope": with_a_slope,
    "RAS": lambda path: reorient(path, "RAS"),
    "one file turned": lambda path: reorient(path, "ILA" if "t2w" in path.name else "LPS"),
    "gzip members": in_gzip_members,
    "not gzip after all": lambda path: path.write_bytes(gzip.decompress(path.read_bytes())),
    "mixed letter case": lambda path: (
        "t1" in path.name and path.rename(path.parent / path.name.lower())
    ),
    "link": behind_a_link,
    "strays": among_strays,
}


@pytest.mark.parametrize("way", VARIATIONS)
def test_ordinary_variation_changes_nothing(tmp_path, way, caplog):
    for path in write_case(tmp_path / "raw", CLEAN).values():
        VARIATIONS[way](path)
    assert_same(tmp_path / "raw", "P")
    assert "WARNING" not in caplog.text


def test_the_air_stays_zero_when_a_writer_picks_its_own_scaling(tmp_path):
    paths = write_case(tmp_path, CLEAN)
    for role in ROLES[:4]:
        image = nib.Nifti1Image(np.rint((arrays()[role] + 7.01) / 0.07).astype(np.uint16), AFFINE)
        image.header.set_slope_inter(0.07, -7.01)
        nib.save(image, paths[role])
    assert nib.load(paths["t1n"]).get_fdata()[0, 0, 0] != 0
    assert_same(tmp_path, "P", step=0.05)


def test_a_cavity_is_in_no_region_and_a_native_grid_keeps_its_spacing(tmp_path):
    case, affine = arrays(), np.diag([-0.5, -0.86, 3.0, 1])
    case["seg"][10, 12, 3] = 4
    for role, array in case.items():
        reorient(save(tmp_path / f"BraTS-GLI-00005-100-{role}.nii", array, affine), "SLP")
    reference = open_cohort(tmp_path)[0].load().reference
    np.testing.assert_array_equal(reference.stored, case["seg"] % 4)
    assert reference.grid.spacing_mm == pytest.approx((0.5, 0.86, 3))


@pytest.mark.parametrize("ending", ["seg2", "rater2", "seg_rater2"])
def test_a_second_rater_is_read_in_the_references_scheme(tmp_path, ending):
    second = np.roll(relabelled(AS_2021), 1, axis=0)
    write_case(tmp_path, "P_{}.nii", endings=(*OLD, ending), seg=relabelled(AS_2021), seg2=second)
    found = assert_same(tmp_path, "P").load().further_raters[2].stored
    np.testing.assert_array_equal(found, np.roll(arrays()["seg"], 1, axis=0))


def test_a_container_may_see_one_folder_as_the_scans_and_as_the_labels(tmp_path, caplog):
    second = np.roll(arrays()["seg"], 1, axis=0)
    write_case(tmp_path / "raw", "{}.nii", endings=(*OLD, "seg2"), seg2=second)
    labels = shutil.copytree(tmp_path / "raw", tmp_path / "raw_labels")
    assert (
        assert_same(tmp_path / "raw", "raw", labels=labels, scheme=BRATS2023).load().further_raters
    )
    assert "WARNING" not in caplog.text


def test_references_apart_from_their_dataset_json_are_not_read_by_their_name(tmp_path):
    name = "BraTS-GLI-00000-000"
    endings = [*(f"raw/imagesTr/{name}_000{n}" for n in range(4)), f"raw_labels/{name}"]
    write_case(tmp_path, "{}.nii.gz", endings=endings, seg=relabelled(AS_MSD))
    dataset = {"channel_names": dict(enumerate(OLD[:4])), "labels": {"ED": 1, "NCR": 2, "ET": 3}}
    (tmp_path / "raw/dataset.json").write_text(json.dumps(dataset))
    with pytest.raises(InputError, match="ambiguous"):
        assert_same(tmp_path / "raw", name, labels=tmp_path / "raw_labels")


def test_a_large_file_is_read_alike_after_its_length_is_tested(tmp_path, monkeypatch):
    monkeypatch.setattr("segrely.core.image.nifti._TRUSTED_BYTES", 0)
    write_case(tmp_path, CLEAN)
    assert_same(tmp_path, "P")


@pytest.mark.parametrize(
    ("truth", "other"),
    [
        ("labelsTr/sub-1", "predictions/sub-1-seg"),
        ("ground_truth/sub-1", "model/sub-1_automated_approx_segm"),
        ("manual/sub-1_dseg", "nnunet/sub-1_desc-tumor_dseg"),
    ],
)
def test_a_prediction_elsewhere_never_replaces_the_reference(tmp_path, truth, other):
    write_case(tmp_path, "images/sub-1-{}.nii", seg=None)
    reference = save(tmp_path / f"{truth}.nii", arrays()["seg"], AFFINE)
    save(tmp_path / f"{other}.nii", arrays(1)["seg"], AFFINE)
    with pytest.raises(InputError, match=r"(?s)second reference.*--labels"):
        open_cohort(tmp_path, scheme=BRATS2023)
    assert_same(tmp_path, "sub-1", scheme=BRATS2023, labels=reference.parent)


def test_a_deeper_mask_does_not_hide_a_plain_reference(tmp_path):
    for name in ("P.nii", "predictions/P-seg.nii"):
        save(tmp_path / name, arrays()["seg"], AFFINE)
    with pytest.raises(InputError, match="second reference"):
        find_cases(tmp_path, BRATS, references="alone").complete_cases()


def test_upenns_automated_mask_gives_way_from_its_own_folder(tmp_path):
    manual = save(tmp_path / "images_segm/U_segm.nii", arrays()["seg"], AFFINE)
    save(tmp_path / "automated_segm/U_automated_approx_segm.nii", arrays()["seg"], AFFINE)
    assert [
        case.reference for case in find_cases(tmp_path, BRATS, references="alone").complete_cases()
    ] == [manual]


@pytest.mark.parametrize(
    ("folders", "patients"),
    [
        (["sub-1/ses-A", "sub-1/ses-B", "sub-2/ses-C"], ["sub-1", "sub-1", "sub-2"]),
        (["HGG/case1", "LGG/case2"], ["case1", "case2"]),
    ],
)
def test_sessions_keep_their_patient_and_other_cases_their_short_names(tmp_path, folders, patients):
    for number, folder in enumerate(folders):
        write_case(tmp_path, f"{folder}/{{}}.nii", number, OLD)
    cases = open_cohort(tmp_path, scheme=BRATS2023)
    assert [case.info.patient for case in cases] == patients


def test_a_reference_never_pairs_across_patients_folders(tmp_path):
    for number, (scans, mask) in enumerate([("A/2020", "C/2020"), ("B/2021", "B/2021")]):
        write_case(tmp_path / "raw", f"{scans}/{{}}.nii", number, OLD[:4])
        save(tmp_path / "truth" / mask / "seg.nii", arrays(number)["seg"], AFFINE)
    with pytest.raises(InputError, match=r"(?s)2 problems.*2020 has no reference.*C_2020"):
        open_cohort(tmp_path / "raw", labels=tmp_path / "truth", scheme=BRATS2023)


def test_an_extra_mask_is_no_case_and_t1_pre_is_the_t1(tmp_path, caplog):
    write_case(tmp_path, "P_{}.nii", endings=("T1_pre", "T1_post", "T2", "FLAIR", "seg"))
    extra = save(tmp_path / "P_pred_seg.nii", arrays(1)["seg"], AFFINE)
    assert_same(tmp_path, "P", scheme=BRATS2023)
    assert "P_pred_seg.nii: it is not read" in caplog.text
    extra.rename(tmp_path / "P_2_seg.nii")
    with pytest.raises(InputError, match="P_2 has no scans"):
        assert_same(tmp_path, "P", scheme=BRATS2023)
