"""Study a cohort in bfloat16 and in float32, and print how far the scores move.

On a processor without bfloat16, the convolutions round as its instructions would.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from segrely import app
from segrely.schemas.documents import read_record
from segrely.schemas.results.sections import PROVENANCE_FILE, ProvenanceFile

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.model.pretend_bfloat16 import bfloat16_processor

SCORES = ["dice", "ece", "auroc"]
GROUPS = ["predictor", "condition", "region"]


def scores_in(variant: str, options: argparse.Namespace, out: Path) -> pd.DataFrame:
    with bfloat16_processor():
        settings = {"study": options.study, "variant": variant, "device": "cpu"}
        app.study(options.data, models=options.model, out=out, **settings)
    ran = read_record(out / "local" / PROVENANCE_FILE, ProvenanceFile).inference.variant
    if ran != variant:
        sys.exit(f"{ran} ran in place of {variant}.")
    return pd.read_csv(out / "local" / "cases.csv").set_index(["case", *GROUPS])[SCORES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a labelled cohort")
    parser.add_argument("--model", type=Path, action="append", required=True)
    parser.add_argument("--study", default="clean")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        exact, rough = (scores_in(v, options, Path(folder, v)) for v in ("float32", "bfloat16"))
    changes = rough - exact
    largest = {
        "of a case": changes.abs().max(),
        "of a mean": changes.groupby(GROUPS).mean().abs().max(),
        "defined in only one": (rough.isna() != exact.isna()).sum(),
    }
    print(f"Largest changes in {len(changes)} rows\n{pd.DataFrame(largest).round(5)}")
    print(changes.loc[changes.abs().max(axis=1).nlargest(5).index].round(5))


if __name__ == "__main__":
    main()
