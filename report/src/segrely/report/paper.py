"""The study's main tables as LaTeX and CSV, and its methods: the folder `tables/`."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from segrely.metrics.case.records import LEADERBOARD
from segrely.metrics.summaries.describe import ALL_REGIONS, records
from segrely.report.latex import escaped, latex_document, latex_table
from segrely.report.questions import (
    ACCURACY,
    BREAKING,
    DICE,
    JUDGED_RISES,
    PAPERS_RISES,
    RELIABILITY,
    Column,
    with_values,
)
from segrely.report.view import PAIRED, SCORE, Figures, rows_where
from segrely.report.wording import UNDEFINED, number
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictors import ENSEMBLE
from segrely.schemas.tables import as_cell

TABLES = "tables"
_NAMES = ("accuracy", "reliability", "corruptions", "signals", "ensemble", "sites")
PAPER_FILES = tuple(
    f"{TABLES}/{name}"
    for name in (
        "all.tex",
        "methods.tex",
        "methods.txt",
        *(f"{n}.{e}" for n in _NAMES for e in ("tex", "csv")),
    )
)
_INTERVALS = " Round brackets hold 95% intervals."
_USUAL = " Those of scores allow for rare failures, and square brackets hold Student's."
_WORST = " Pairs that lack a mask are left out, and could make an effect as bad as its third line."
_PENALTY = " A region that is missed or invented scores a large penalty for HD95."

Values = tuple[float, ...]


@dataclass(frozen=True)
class _PaperTable:
    caption: str
    keys: Sequence[str]
    columns: Sequence[Column]
    # Each row's keys, how many it rests on, and the values of each column.
    rows: Sequence[tuple[Sequence[str], float, Sequence[Values]]]
    counted: str = "patients"


def paper_files(
    views: Sequence[Figures],
    methods: Sequence[str],
    convention: str,
    by_site: pd.DataFrame | None = None,
) -> dict[str, bytes]:
    """By path. `by_site` is the table of `sites.csv`, where there are many."""
    tables = dict(zip(_NAMES, _main_tables(views), strict=False))
    if by_site is not None and not by_site.empty:
        tables["sites"] = _site_table(by_site, views)
    if len(tables["signals"].columns) < 2:  # Without maps it would repeat the table before it.
        del tables["signals"]
    tables = {name: table for name, table in tables.items() if table.rows}
    if convention == LEADERBOARD:
        tables = {name: _in_voxels(table) for name, table in tables.items()}
    texts = {
        "methods.txt": "\n\n".join(methods) + "\n",
        "methods.tex": "\n\n".join(map(escaped, methods)) + "\n",
    }
    for name, table in tables.items():
        texts |= {f"{name}.tex": _as_latex(name, table), f"{name}.csv": _as_csv(table)}
    texts["all.tex"] = latex_document(["methods", *tables])
    return {f"{TABLES}/{name}": text.encode() for name, text in texts.items()}


def _main_tables(views: Sequence[Figures]) -> Iterator[_PaperTable]:
    clean = [
        (v, (p, CLEAN.name, r)) for v in views for p in v.all_predictors for r in v.task.regions
    ]
    yield _of_places(
        "Mean accuracy on clean scans." + _PENALTY,
        clean,
        (0, 2),
        ACCURACY,
        views,
    )
    detection = Column(SCORE, "auroc_disagreement", "AUROC of disagreement")
    yield _of_places(
        "Calibration and the detection of errors on clean scans.",
        clean,
        (0, 2),
        [*RELIABILITY, detection],
        views,
    )
    shifted = [
        (v, (p, c, ALL_REGIONS)) for v in views for p in v.all_predictors for c in v.conditions[1:]
    ]
    for signals, rises in (
        ("in and around the reference too, as in the paper", PAPERS_RISES),
        ("near the prediction, which the verdicts judge", JUDGED_RISES),
    ):
        caption = "Each corruption against the clean scans, over all regions."
        caption += f" A rise is that of a signal's mean {signals}."
        yield _of_places(caption, shifted, (0, 1), [BREAKING[1], *rises], views)
    paired = [Column(PAIRED, c.metric, c.label, c.places) for c in (*ACCURACY[:2], RELIABILITY[0])]
    ensembles = [(view, place) for view, place in clean if place[0] == ENSEMBLE]
    yield _of_places(
        "The ensemble less its first member, as the mean within cases on clean scans." + _PENALTY,
        ensembles,
        (2,),
        paired,
        views,
    )


def _of_places(
    caption: str,
    places: Sequence[tuple[Figures, tuple[str, ...]]],
    keys: Sequence[int],
    columns: Sequence[Column],
    views: Sequence[Figures],
) -> _PaperTable:
    columns, has_models, rows = with_values(columns, places), len(views) > 1, []
    for view, place in places if columns else ():
        values = [column.values(view, *place) for column in columns]
        count = view.look_up(columns[0].kind, place[0], place[1], place[2], columns[0].metric).get(
            "patients", math.nan
        )
        if not all(math.isnan(value) for each in values for value in each):
            rows.append(([*[view.name] * has_models, *(place[at] for at in keys)], count, values))
    names = [*["model"] * has_models, *(("predictor", "condition", "region")[at] for at in keys)]
    notes = _USUAL * any(column.kind == SCORE for column in columns)
    notes += _WORST * any(_lacks_masks(values) for *_, values in rows)
    return _PaperTable(caption + _INTERVALS + notes, names, columns, rows)


def _lacks_masks(values: Sequence[Values]) -> bool:
    """Whether these are effects, and some have a worst case that is not their estimate."""
    effects = [each for each in values if len(each) == 4 and not math.isnan(each[3])]
    return any(not math.isclose(each[0], each[3], abs_tol=1e-9) for each in effects)


def _site_table(by_site: pd.DataFrame, views: Sequence[Figures]) -> _PaperTable:
    clean = rows_where(by_site, condition=CLEAN.name, region=ALL_REGIONS, metric="dice")
    keys = ["model", "site"] if len(views) > 1 else ["site"]
    by_region = by_site[by_site["region"] != ALL_REGIONS]
    cases = by_region.groupby(["model", "site"])["n"].max().astype(float)
    rows = [
        (
            [row[key] for key in keys],
            cases[row["model"], row["site"]],
            [tuple(row[n] for n in ("mean", "mean_low", "mean_high", "usual_low", "usual_high"))],
        )
        for row in records(clean)
    ]
    return _PaperTable(
        "Mean Dice of the submitted masks on clean scans, over all regions." + _INTERVALS + _USUAL,
        keys,
        [DICE],
        rows,
        "cases",
    )


def _in_voxels(table: _PaperTable) -> _PaperTable:
    columns = [replace(c, label=c.label.replace("mm", "voxels")) for c in table.columns]
    return replace(table, columns=columns)


def _as_latex(name: str, table: _PaperTable) -> str:
    """Each row's intervals stand below it, so that it fits a page's width."""
    words = [*table.keys, table.counted]
    header, rows = [*map(str.capitalize, words), *(column.label for column in table.columns)], []
    has_worst_cases = any(_lacks_masks(values) for *_, values in table.rows)
    for keys, count, values in table.rows:
        texts = [column.texts(own) for column, own in zip(table.columns, values, strict=True)]
        rows.append([*keys, number(count, 0), *(each[0] for each in texts)])
        for at, pattern in ((1, "({}, {})"), (3, "[{}, {}]"))[: (len(texts[0]) - 1) // 2]:
            spans = (pattern.format(*each[at:]) * (each[at] != UNDEFINED) for each in texts)
            rows.append([""] * len(words) + [*spans])
        if has_worst_cases:
            rows.append([""] * len(words) + [f"at worst {each[3]}" for each in texts])
    return latex_table(name, table.caption, header, rows, len(table.keys))


def _as_csv(table: _PaperTable) -> str:
    """With every digit."""
    names = (c.metric if c.kind == SCORE else f"{c.metric}_{c.kind}" for c in table.columns)
    ends = ["", "_low", "_high"]
    ends += ["_usual_low", "_usual_high"] if table.columns[0].kind == SCORE else ["_worst_case"]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(
        [
            *table.keys,
            table.counted,
            *(name + end for name in names for end in ends),
        ]
    )
    for keys, n, values in table.rows:
        count = None if math.isnan(n) else int(n)
        writer.writerow(map(as_cell, [*keys, count, *(each for own in values for each in own)]))
    return text.getvalue()
