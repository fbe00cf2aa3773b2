"""The tables and the verdict that `audit` writes beside its page."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from segrely.core.runtime.files import write_atomically
from segrely.metrics.summaries.audit import Audit, is_empty, least_stable
from segrely.schemas.audit import (
    AUDIT_VERSION,
    CASES_FILE,
    STABILITY_COLUMNS,
    STABILITY_FILE,
    TO_LABEL_FILE,
    VERDICT_FILE,
    SiteTest,
)
from segrely.schemas.conditions import CLEAN
from segrely.schemas.conversion import StoppedCase
from segrely.schemas.records import FORMAT_VERSION
from segrely.schemas.splits import UNKNOWN
from segrely.schemas.tables import write_table


def write_tables(out: Path, audit: Audit, note: str = "") -> None:
    """Each row of the cases gets `note`."""
    why = audit.purposes
    ranks = {case.info.case: rank for rank, case in enumerate(audit.worst, start=1)}
    cases = {
        case.info.case: {
            **{column: getattr(case.info, column) for column in ("case", "patient", "group")},
            "purpose": why.get(case.info.case),
            "review_rank": ranks.get(case.info.case),
            "empty": is_empty(case),
            "lowest_stability": least_stable(case)[0],
            "lowest_under": least_stable(case)[1],
            "unstable": case.is_unstable,
            "signal": case.signal,
            "flagged": case.is_flagged,
            "seen_in_training": UNKNOWN if case.seen_in_training is None else case.seen_in_training,
            "mean_stability": audit.stability(case),
            "note": note,
            "format_version": AUDIT_VERSION,
        }
        for case in audit.cases
    }
    write_table(out / CASES_FILE, list(cases[audit.cases[0].info.case]), cases.values())
    columns = ["case", "patient", "purpose", "review_rank", "format_version"]
    write_table(out / TO_LABEL_FILE, columns, (cases[name] for name in why))
    columns = [*STABILITY_COLUMNS, "volume_ml", "clean_volume_ml"]
    cells = (
        (case.info.case, condition, region, dice, ml, case.overlaps[CLEAN.name][region][1])
        for case in audit.cases
        for condition, regions in case.overlaps.items()
        for region, (dice, ml) in regions.items()
    )
    rows = (dict(zip(columns, row, strict=True), format_version=FORMAT_VERSION) for row in cells)
    write_table(out / STABILITY_FILE, [*columns, "format_version"], rows)


def write_verdict(out: Path, audit: Audit, verdict: str, stopped: Sequence[StoppedCase]) -> None:
    def as_fields(test: SiteTest | None) -> dict[str, object] | None:
        return None if test is None else asdict(test) | {"differs": test.differs}

    document = {
        "format_version": AUDIT_VERSION,
        "verdict": verdict,
        "cases": len(audit.cases),
        "stopped": [each.case for each in stopped],
        "empty": sum(map(is_empty, audit.cases)),
        "unstable": audit.unstable,
        "unstable_below": audit.unstable_below,
        "baseline_conditions": audit.baseline and audit.baseline.conditions,
        "flagged": audit.flagged,
        "site_test": as_fields(audit.signal_test),
        "stability_test": as_fields(audit.stability_test),
    }
    write_atomically(out / VERDICT_FILE, json.dumps(document, indent=1, allow_nan=False) + "\n")
