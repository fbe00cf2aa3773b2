from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segrely.prep.convert.roles import suggest, words_of
from segrely.prep.convert.series import Identity, Series


def series(description="", times=(), **fields):
    timings = dict(zip(("echo_ms", "repetition_ms", "inversion_ms"), times, strict=False))
    fields = {"modality": "MR", "is_dicom": True, "slices": 24, **timings, **fields}
    return Series("s", Identity(description=description), Path(), **fields)


@pytest.mark.parametrize(
    ("role", "description", "times", "fields"),
    [
        ("t2f", "T2", (127, 9000, 2250), {}),
        ("t2f", "t2_tirm_tra_dark-fluid", (90, 9000), {}),
        ("t2w", "ax", (88, 4003), {}),
        ("t2w", "T2 post", (400, 3200), {"has_agent": True}),
        ("t1n", "T1", (10, 650), {}),
        ("t1n", "t1_mprage_sag", (2.9, 2300, 900), {"technique": ("GR", "IR")}),
        ("t1n", "T1pre_reg", (10, 650), {"has_agent": True}),
        ("t1n", "AX_T1_pre_gd", (10, 650), {}),
        ("t1n", "T1 w/o contrast", (10, 650), {}),
        ("t1n", "T1 ohne KM", (10, 650), {}),
        ("t1n", "T1 posterior fossa post-op", (10, 650), {}),
        ("t1n", "T1 COR SPACE", (10, 650), {}),
        ("t1c", "T1", (10, 650), {"has_agent": True}),
        ("t1c", "T1 preop +C", (10, 650), {}),
        ("t1c", "T1CE", (10, 650), {}),
        ("t1c", "T1post", (10, 650), {}),
        ("t1c", "t1_se_tra_KM", (10, 650), {}),
        ("t1c", "AX_T1_POST_GD_FLAIR", (24, 2500, 920), {}),
        ("t1c", "AX_T1_POST_GD_FLAIR", (), {}),
        ("t1c", "3D_AX_T1_postcontrast", (), {}),
        ("t2w", "3D_AX_T2_SPACE", (), {}),
        ("t2f", "Ax T2 FLAIR", (), {}),
        ("", "PD", (15, 3000), {}),
        ("", "STIR", (30, 4000, 160), {}),
        ("", "ax gre", (20, 600), {"technique": ("GR",)}),
        ("", "T2*", (), {}),
        ("", "TOF_3D", (3.4, 21), {}),
        ("", "ax", (90, 5000), {"technique": ("EP", "SE")}),
        ("", "T1", (10, 650), {"repeats_positions": True}),
        ("", "T1", (10, 650), {"slices": 3}),
        ("", "dT1", (), {"image_type": ("DERIVED", "SECONDARY")}),
        ("", "T1", (10, 650), {"modality": "CT"}),
    ],
)
def test_a_series_gets_its_role(role, description, times, fields):
    assert suggest(series(description, times, **fields)).role == role


@pytest.mark.parametrize(
    ("manufacturer", "tesla", "group"),
    [
        ("GE MEDICAL SYSTEMS", 15000, "GE 1.5T"),
        ("Siemens Healthineers", 2.89, "Siemens 3T"),
        ("Philips", 1.494, "Philips 1.5T"),
        ("Hyperfine  Inc", 0.064, "Hyperfine Inc 0.06T"),
        ("", None, ""),
    ],
)
def test_one_scanner_has_one_group(manufacturer, tesla, group):
    assert series(manufacturer=manufacturer, tesla=tesla).group == group


@given(st.text(), st.lists(st.floats(1, 1e4), max_size=3))
def test_no_text_of_a_description_reaches_a_reason(text, times):
    description = f"{text} Zqx {text}"
    assert "zqx" not in f"{suggest(series(description, times))} {words_of(description)}".lower()
