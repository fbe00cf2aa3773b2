"""Show how often a calibration's guarantees held on labelled cases that `apply` has bounded."""

import argparse
from pathlib import Path

import pandas as pd

from segrely import app


def coverage(references: Path, applied: Path) -> pd.DataFrame:
    """By region, the mean over cases of what each guarantee bounds."""
    keys = ["case", "region"]
    own, inner, outer = (
        pd.DataFrame(app.score(references, applied / name)["cases"]).set_index(keys)
        for name in ("calibrated", "inner", "outer")
    )
    ranges = pd.read_csv(applied / "ranges.csv", dtype={"case": str}).set_index(keys)
    ranges = ranges[ranges["dice_floor"].notna()]  # Cases after an alarm have no bounds.
    size, low, high = (ranges[name] for name in ranges if name.startswith("volume"))
    true, predicted = (
        next(c for c in own if c.startswith(k)) for k in ("reference_v", "predicted_v")
    )
    # The two tables may differ in their unit.
    true_size = own[true] * size / own[predicted]
    held = {
        "outer mask holds": outer["sensitivity"],
        "inner mask is wrong": (1 - inner["precision"].fillna(1))
        * inner[predicted]
        / own[predicted],
        "size in range": true_size.reindex(size.index).between(low, high),
        "Dice reaches floor": own["dice"].reindex(size.index) >= ranges["dice_floor"],
    }
    return pd.DataFrame(held).loc[ranges.index].astype(float).groupby("region").mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("references", type=Path, help="The cohort's folder.")
    parser.add_argument("applied", type=Path, help="What `segrely apply` wrote for it.")
    print(coverage(**vars(parser.parse_args())).round(3).to_string())
