"""Convert a real PET and CT, and check its volumes against plastimatch and its SUV.

Usage: python scripts/measure_pet_ct.py FOLDER

FOLDER is `example_patients/cervical_cancer` of Marcus-Milantoni/Slicer_scripting_tutorial. Among
its PET files is a map of SUV factors that another program computed.
"""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import pydicom
import SimpleITK

from segrely import app
from segrely.prep.convert.suv import scale_of

ORGANS = (
    *("liver", "small_bowel", "urinary_bladder", "femur_left", "femur_right"),
    *("lung_upper_lobe_left", "lung_lower_lobe_left", "lung_upper_lobe_right"),
    *("lung_middle_lobe_right", "lung_lower_lobe_right"),
)


def compare_volumes(folder: Path, work: Path) -> None:
    """Print each organ's volume, and its difference from plastimatch's."""
    command = ["plastimatch", "convert", "--input", folder / "RTstruct.dcm", "--xor-contours"]
    command += ["--referenced-ct", folder / "CT_images", "--output-prefix", work / "theirs"]
    subprocess.run(
        [*map(str, command), "--prefix-format", "nii.gz"], check=True, capture_output=True
    )
    ours = nib.Nifti1Image.load(next(work.glob("raw/labelsTr/*.nii.gz")))
    labels, voxel_ml = np.asarray(ours.dataobj), abs(np.linalg.det(ours.affine)) / 1000
    for value, organ in enumerate(ORGANS, start=1):
        theirs = nib.Nifti1Image.load(work / "theirs" / f"{organ}.nii.gz")
        ml = np.count_nonzero(labels == value) * voxel_ml
        their_ml = np.count_nonzero(theirs.dataobj) * abs(np.linalg.det(theirs.affine)) / 1000
        print(f"{organ:24}{ml:8.1f} mL {ml / their_ml - 1:+.1%}")


def compare_suv(folder: Path, work: Path) -> None:
    """Print how far the PET is from ITK's reading of it, times the other program's factor."""
    headers = {p: pydicom.dcmread(p, stop_before_pixels=True) for p in folder.glob("PET_images/*")}
    (mapping,) = (each for each in headers.values() if each.Modality == "RWV")
    factor = next(
        own.RealWorldValueSlope
        for each in mapping.ReferencedImageRealWorldValueMappingSequence
        for own in each.RealWorldValueMappingSequence
        if "SUVbw" in own.MeasurementUnitsCodeSequence[0].CodeValue
    )
    slices = {float(h.ImagePositionPatient[2]): p for p, h in headers.items() if h is not mapping}
    activity = SimpleITK.ReadImage([slices[z] for z in sorted(slices)], SimpleITK.sitkFloat32)
    ours = SimpleITK.ReadImage(next(work.glob("raw/imagesTr/*_0001.nii.gz")))
    suv = SimpleITK.GetArrayFromImage(ours)
    theirs = factor * SimpleITK.GetArrayFromImage(SimpleITK.Resample(activity, ours))
    own = scale_of([headers[path] for path in slices.values()]).to_suv
    print(f"SUV for each Bq/mL: {own:.6g}, and theirs {factor:.6g}")
    print(f"SUV up to {suv.max():.1f}, and at most {np.abs(suv - theirs).max():.2g} from theirs")


def main(folder: Path) -> None:
    """Convert the case, and print both comparisons."""
    with TemporaryDirectory() as name:
        work, labels = Path(name), {organ: value for value, organ in enumerate(ORGANS, start=1)}
        (work / "task.yaml").write_text(f"channels: [CT, PET]\nlabels: {labels}")
        started = time.process_time()
        app.convert(folder, task=work / "task.yaml", out=work / "raw", workers=1)
        print(f"Converted in {time.process_time() - started:.0f} CPU seconds, without dcm2niix's")
        compare_volumes(folder, work)
        compare_suv(folder, work)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
