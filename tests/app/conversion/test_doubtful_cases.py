"""A case that may have been converted wrongly reaches no score unseen."""

import nibabel as nib

from segrely.schemas.cohort.conversion import read_conversion
from tests.app.conversion.conftest import CASE, SPACING_MM
from tests.app.conversion.hospital import CHANNELS, save_native


def test_an_automatic_reference_stops_the_cohort_until_it_is_accepted(cli, convert, site):
    (site / "pacs/study/tumour-seg.nii.gz").rename(site / "pacs/study/tumour-pred-seg.nii.gz")
    assert convert("--workers", 1)[0] == 0
    for command in (("check", "raw"), ("prepare", "raw", "--out", "prepared")):
        code, out, err = cli(*command, "--study", "clean")
        assert (code, "a program made it" in out + err) == (2, True)
        assert "accept: [doubtful_conversions]" in out + err
    (site / "raw" / "site.yaml").write_text("accept: [doubtful_conversions]")
    assert cli("check", "raw", "--study", "clean")[0] == 0


def test_a_native_scan_without_an_orientation_is_doubted(convert, site, head):
    folder = site / "nifti" / "Smith"
    for channel in CHANNELS:
        save_native(folder / f"{channel}.nii.gz", *head.native(channel, SPACING_MM))
    save_native(folder / "brain_mask.nii.gz", *head.native("t1c", SPACING_MM, "brain"))
    bare = nib.Nifti1Image(head.native("t2w", SPACING_MM)[0], None)
    bare.header.set_zooms(SPACING_MM)
    nib.save(bare, folder / "t2w.nii.gz")
    assert convert("--workers", 1, source="nifti", out="new")[0] == 0
    mirrored = [d for d in read_conversion(site / "new" / CASE).doubts if "mirrored" in d]
    assert mirrored == ["The T2 may be mirrored: its header gives no one orientation."]
