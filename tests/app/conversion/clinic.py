"""A radiotherapy department's export: CT, PET and structure sets of boxes with known volumes."""

import zlib
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom

from segrely import app
from segrely.core.image.volume import Grid
from segrely.schemas.tables import read_table
from tests.app.conversion.hospital import FLIP, MARKED_DATE, MARKED_UID, MARKER, write_series
from tests.app.conversion.rtstructs import item, outlines, write_rtstruct

SHAPE, SPACING = (20, 16, 10), (4.0, 4.0, 5.0)
AFFINE = FLIP @ np.diag([*SPACING, 1])
AFFINE[:3, 3] = 38, 30, -20
GRID = Grid(SHAPE, AFFINE, SPACING)
# In LPS, so that the left kidney has the higher first index.
BOXES = {
    "liver": np.s_[2:9, 2:8, 4:9],
    "kidney_left": np.s_[13:17, 9:13, 2:6],
    "kidney_right": np.s_[3:7, 10:13, 1:5],
}
TASK = "channels: [CT]\nlabels: {liver: 1, kidney_left: 2, kidney_right: 3}\n"
NAMES = {"Liver": "liver", "Kidney_L": "kidney_left", "Rt Kidney": "kidney_right"}
_MARKED_IN_A_SET = (
    *("StructureSetLabel", "StructureSetName", "StructureSetDescription", "SeriesDescription"),
    *("ReviewerName", "OperatorsName", "StationName", "SoftwareVersions"),
)


def mask(organ, shift=0):
    drawn = np.zeros(SHAPE, bool)
    drawn[BOXES[organ]] = True
    return np.roll(drawn, shift, axis=0)


def true_labels(*without):
    return sum(n * mask(o) for n, o in enumerate(BOXES, start=1) if o not in without)


def hounsfield(patient="A"):
    noise = np.random.default_rng(zlib.crc32(patient.encode())).integers(-9, 9, SHAPE)
    body = np.pad(np.full(np.subtract(SHAPE, (2, 2, 0)), 960), [(1, 1), (1, 1), (0, 0)])
    return body - 1000 + 100 * true_labels() + noise


def write_ct(folder, patient="A", affine=AFFINE, **tags):
    usual = {"Modality": "CT", "RescaleIntercept": -1024, "RescaleSlope": 1, "SeriesNumber": 2}
    usual["ImageType"] = ["ORIGINAL", "PRIMARY", "AXIAL"]
    return write_series(folder, hounsfield(patient) + 1024, affine, patient=patient, **usual | tags)


def pet_tags(**changes):
    """Of 200 MBq of F-18, one half-life before the scan, in 80 kg: an SUV is 1,250 Bq/mL."""
    drug = {"RadionuclideTotalDose": 2e8, "RadionuclideHalfLife": 6600}
    drug["RadiopharmaceuticalStartTime"] = "091000.00"
    drug |= {key: changes.pop(key) for key in list(changes) if key.startswith("Radio")}
    return {
        **{"Modality": "PT", "Units": "BQML", "DecayCorrection": "START", "PatientWeight": 80},
        **{"SeriesDate": MARKED_DATE, "SeriesTime": "110000", "CorrectedImage": ["DECY", "ATTN"]},
        **{"AcquisitionDate": MARKED_DATE, "AcquisitionTime": "110400", "SeriesNumber": 7},
        **{"RescaleIntercept": 0, "RescaleSlope": 2.5, "ImageType": ["ORIGINAL", "PRIMARY"]},
        "RadiopharmaceuticalInformationSequence": [item(**drug)],
        **changes,
    }


def uptake(points_mm):
    """The PET's stored values, which are linear in RAS, so that resampling is exact."""
    return 2000 + points_mm @ [5, 3, 2]


def write_pet(folder, patient="A", **changes):
    affine = FLIP @ np.diag([10.0, 10, 8, 1])
    affine[:3, 3] = 50, 45, -30
    points = nib.affines.apply_affine(affine, np.moveaxis(np.indices((11, 10, 9)), 0, -1))
    return write_series(folder, uptake(points), affine, patient=patient, **pet_tags(**changes))


def write_set(path, scan, names=NAMES, *, shift=0, maker="Planning", **tags):
    """`names` gives each structure's organ, or None for one without contours."""
    contours = {n: outlines(mask(o, shift), GRID) if o else [] for n, o in names.items()}
    contours[f"PTV {MARKER}"] = outlines(mask("liver", 1), GRID)
    marked = dict.fromkeys(_MARKED_IN_A_SET, MARKER) | {"StructureSetDate": MARKED_DATE}
    marked |= {"Manufacturer": f"{maker} {MARKER}", "ManufacturerModelName": MARKER}
    marked["SOPInstanceUID"] = f"{MARKED_UID}.9.{zlib.crc32(str(path).encode())}"
    return write_rtstruct(path, contours, sorted(scan.iterdir()), **marked | tags)


def write_patient(patient, names=NAMES, root="pacs", **tags):
    scan = write_ct(Path(root, patient, "ct"), patient)
    if names:
        write_set(Path(root, patient, "rs.dcm"), scan, names, **tags)
    return scan


def convert(task=TASK, source="pacs", **options):
    Path("task.yaml").write_text(task)
    return app.convert(source, task="task.yaml", out="raw", workers=1, **options)


def case_of(patient):
    rows = read_table(Path("raw-key.csv"), ["case"])
    return next(r["case"] for r in rows if r["patient_id"].endswith(f"-{patient}") and r["case"])


def table():
    return read_table(Path("raw/series.csv"), ["series"])


def stopped():
    path = Path("raw/stopped.csv")
    return " ".join(row["cause"] for row in read_table(path, ["cause"])) if path.exists() else ""


def voxels(path):
    """An image on the CT's own axes, as nibabel reads it."""
    image = nib.load(path)
    image = image.as_reoriented(nib.orientations.io_orientation(FLIP @ image.affine))
    assert np.allclose(image.affine, AFFINE, atol=1e-3)
    return np.asarray(image.dataobj)


def retag(folder, **tags):
    for path in folder.iterdir():
        image = pydicom.dcmread(path)
        image.update(tags)
        image.save_as(path)
