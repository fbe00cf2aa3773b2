"""The folder `tables/`: the main tables as CSV, and as LaTeX that needs booktabs alone."""

import csv
import io
import math
import re
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

import pandas as pd
from anyascii import anyascii

from segrely.core.task.task import Task
from segrely.metrics.case.records import LEADERBOARD
from segrely.metrics.summaries.describe import ALL_REGIONS, records
from segrely.report.common import paper_answers, subgroups
from segrely.report.common import tables as shared
from segrely.report.common.tables import Column
from segrely.report.common.view import PAIRED, SCORE, Place, ResultsView, Verdicts, rows_where
from segrely.report.common.wording import UNDEFINED, number, places_of, predictor_name
from segrely.schemas.conditions import CLEAN
from segrely.schemas.predictors import ENSEMBLE
from segrely.schemas.tables import as_cell

TABLES_FOLDER = "tables"
_NAMES = ("accuracy", "reliability", "corruptions", "signals", "ensemble", "sites")
_ALL_NAMES = (*_NAMES, *paper_answers.NAMES)
PAPER_FILES = (
    *(f"{TABLES_FOLDER}/{name}" for name in ("all.tex", "methods.tex", "methods.txt")),
    *(f"{TABLES_FOLDER}/{name}.{ending}" for name in _ALL_NAMES for ending in ("tex", "csv")),
)
_INTERVALS = " Round brackets hold 95% intervals."
_USUAL = " Those of scores allow for rare failures, and square brackets hold Student's."
_WORST = " Pairs that lack a mask are left out, and could make an effect as bad as its third line."
_PENALTY = " A region that is missed or invented scores a large penalty for HD95."

# Those that LaTeX has. The other capitals, and omicron, look like Latin letters.
_GREEK = {
    letter: name.capitalize() if letter.isupper() else name
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
    for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
}
# A letter on its own is a symbol. Several are a word, which is spelled in Latin letters.
_GREEK_WORD = re.compile(r"[\u0370-\u03ff\u1f00-\u1fff]{2,}")
_SPECIAL = {
    **{letter: f"$\\{name}$" for letter, name in _GREEK.items()},
    **{"\N{MICRO SIGN}": r"$\mu$", "±": r"$\pm$", "≤": r"$\leq$", "≥": r"$\geq$"},
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"},
    # After the end of a row, these would be taken for its options. Two hyphens would be a dash.
    **{sign: f"{{{sign}}}" for sign in "[]*-`"},
    **{"−": "$-$", "–": "--", "×": r"$\times$", "\n": " ", "\r": " "},
}
# Those that the default font encoding has. Other letters are spelled in Latin ones.
_ACCENTED = "àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿßÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝ"
_ROWS_A_PAGE, _HEADER_LETTERS, _NAME_LETTERS = 42, 15, 18

Values = tuple[float, ...]


@dataclass(frozen=True)
class _PaperTable:
    """A table's numbers, before they are written in either format."""

    caption: str
    keys: Sequence[str]
    columns: Sequence[Column]
    # Each row's keys, how many it rests on, and the values of each column.
    rows: Sequence[tuple[Sequence[str], float, Sequence[Values]]]
    counted: str = "patients"


def paper_files(
    views: Sequence[ResultsView],
    methods: Sequence[str],
    by_site: pd.DataFrame | None = None,
    verdicts: Sequence[Verdicts] = (),
) -> dict[str, bytes]:
    """The files of `tables/`, by path.

    `by_site` is the table of a federation's `sites.csv`, and `verdicts` are those of each view.
    """
    tables = dict(zip(_NAMES, _main_tables(views), strict=False))
    if by_site is not None and not by_site.empty:
        tables["sites"] = _site_table(by_site, views)
    if len(tables["signals"].columns) < 2:  # Without maps it would repeat the table before it.
        del tables["signals"]
    tables = {name: table for name, table in tables.items() if table.rows}
    if views[0].study.convention == LEADERBOARD:
        tables = {name: _in_voxels(table) for name, table in tables.items()}
    task = views[0].task
    tables = {name: _worded(table, task) for name, table in tables.items()}
    names = [name for view in views for name in subgroups.names_in(view)]
    methods = [task.worded(paragraph, names) for paragraph in methods]
    texts = {
        "methods.txt": "\n\n".join(methods) + "\n",
        "methods.tex": "\n\n".join(map(_escaped, methods)) + "\n",
    }
    for name, table in tables.items():
        texts |= {f"{name}.tex": _as_latex(name, table), f"{name}.csv": _as_csv(table)}
    answers: dict[str, dict[str, paper_answers.Answers]] = defaultdict(dict)
    for view, own in zip_longest(views, verdicts):
        for name, found in paper_answers.answers_of(view, own):
            if found.table.rows:
                answers[name][view.name] = found
    for name, by_model in answers.items():
        texts |= _answer_files(name, by_model, task, has_models=len(views) > 1)
    texts["all.tex"] = _latex_document(["methods", *tables, *answers])
    return {f"{TABLES_FOLDER}/{name}": text.encode() for name, text in texts.items()}


def _answer_files(
    name: str, by_model: Mapping[str, paper_answers.Answers], task: Task, *, has_models: bool
) -> dict[str, str]:
    """Each model gets a LaTeX table of its own, as its columns may be others."""
    latex, parts = "", []
    for at, (model, (table, keys, numbers)) in enumerate(by_model.items()):
        rows = [
            [
                [part for line in cell for part in textwrap.wrap(_in_latin(line), _NAME_LETTERS)]
                for cell in row
            ]
            for row in table.rows
        ]
        caption = f"{model}: " * has_models + task.worded(table.title)
        label = f"{name}-{at + 1}" if at else name
        latex += _latex_table(label, caption, table.header, _paged(rows), keys)
        parts.append(numbers.assign(model=model) if has_models else numbers)
    whole = pd.concat(parts)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([whole.columns, *(map(as_cell, row.values()) for row in records(whole))])
    return {f"{name}.tex": latex, f"{name}.csv": text.getvalue()}


def _main_tables(views: Sequence[ResultsView]) -> Iterator[_PaperTable]:
    of_places = partial(_of_places, has_models=len(views) > 1)
    predictors = [(view, predictor) for view in views for predictor in view.all_predictors]
    clean = [(v, (p, CLEAN.name, r)) for v, p in predictors for r in v.task.regions]
    yield of_places("Mean accuracy on clean scans." + _PENALTY, clean, (0, 2), shared.ACCURACY)
    detection = Column(SCORE, "auroc_disagreement", "AUROC of disagreement")
    caption = "Calibration and the detection of errors on clean scans."
    yield of_places(caption, clean, (0, 2), [*shared.RELIABILITY, detection])
    shifted = [(v, (p, c, ALL_REGIONS)) for v, p in predictors for c in v.conditions[1:]]
    for signals, rises in (
        ("in and around the reference too, as in the paper", shared.PAPERS_RISES),
        ("near the prediction, which the verdicts judge", shared.JUDGED_RISES),
    ):
        caption = "Each corruption against the clean scans, over all regions."
        caption += f" A rise is that of a signal's mean {signals}."
        yield of_places(caption, shifted, (0, 1), [shared.BREAKING[1], *rises])
    paired = [replace(c, kind=PAIRED) for c in (*shared.ACCURACY[:2], shared.RELIABILITY[0])]
    ensembles = [(view, place) for view, place in clean if place[0] == ENSEMBLE]
    caption = "The ensemble less its first member, as the mean within cases on clean scans."
    yield of_places(caption + _PENALTY, ensembles, (2,), paired)


def _of_places(
    caption: str,
    places: Sequence[tuple[ResultsView, Place]],
    keys: Sequence[int],
    columns: Sequence[Column],
    has_models: bool,
) -> _PaperTable:
    """A table with a row for each place. `keys` say which parts of a place are printed."""
    columns, rows = shared.with_values(columns, places), []
    for view, place in places if columns else ():
        values = [column.values(view, place) for column in columns]
        count = view.look_up(columns[0].kind, *place, columns[0].metric).get("patients", math.nan)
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


def _site_table(by_site: pd.DataFrame, views: Sequence[ResultsView]) -> _PaperTable:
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
    caption = "Mean Dice of the submitted masks on clean scans, over all regions."
    return _PaperTable(caption + _INTERVALS + _USUAL, keys, [shared.DICE], rows, "cases")


def _in_voxels(table: _PaperTable) -> _PaperTable:
    columns = [replace(c, label=c.label.replace("mm", "voxels")) for c in table.columns]
    return replace(table, columns=columns)


def _worded(table: _PaperTable, task: Task) -> _PaperTable:
    columns = [
        replace(c, label=task.worded(c.label), places=places_of(c.metric, task, c.places))
        for c in table.columns
    ]
    return replace(table, caption=task.worded(table.caption), columns=columns)


def _as_csv(table: _PaperTable) -> str:
    """A table as CSV, with every digit."""
    names = (c.metric if c.kind == SCORE else f"{c.metric}_{c.kind}" for c in table.columns)
    ends = ["", "_low", "_high"]
    ends += ["_usual_low", "_usual_high"] if table.columns[0].kind == SCORE else ["_worst_case"]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([*table.keys, table.counted, *(name + end for name in names for end in ends)])
    for keys, n, values in table.rows:
        count = None if math.isnan(n) else int(n)
        writer.writerow(map(as_cell, [*keys, count, *(each for own in values for each in own)]))
    return text.getvalue()


def _as_latex(name: str, table: _PaperTable) -> str:
    """A table as LaTeX. Intervals, and the rest of a long name, stand below to fit a page."""
    words = [*table.keys, table.counted]
    header = [*map(str.capitalize, words), *(column.label for column in table.columns)]
    has_worst_cases = any(_lacks_masks(values) for *_, values in table.rows)
    letters = _NAME_LETTERS * (1 if table.columns[1:] else 2)
    rows = []
    for keys, count, values in table.rows:
        named = (
            predictor_name(key) if kind == "predictor" else key
            for kind, key in zip(table.keys, keys, strict=True)
        )
        cells = [*(textwrap.wrap(_in_latin(key), letters) for key in named), [number(count, 0)]]
        for column, own in zip(table.columns, values, strict=True):
            texts = [number(value, column.places, signed=column.kind != SCORE) for value in own]
            spans = ((1, "({}, {})"), (3, "[{}, {}]"))[: (len(texts) - 1) // 2]
            ends = (span.format(*texts[at:]) * (texts[at] != UNDEFINED) for at, span in spans)
            cells.append([texts[0], *ends, *[f"at worst {texts[3]}"] * has_worst_cases])
        rows.append(cells)
    return _latex_table(name, table.caption, header, _paged(rows), len(table.keys))


def _paged(rows: Sequence[Sequence[Sequence[str]]]) -> list[list[Sequence[str]]]:
    """The lines of each page, from the lines of each row's cells. No row is split."""
    pages: list[list[Sequence[str]]] = [[]]
    for cells in rows:
        lines = list(zip_longest(*cells, fillvalue=""))
        if pages[-1] and len(pages[-1]) + len(lines) > _ROWS_A_PAGE:
            pages.append([])
        pages[-1] += lines
    return pages


def _latex_table(
    name: str, caption: str, header: Sequence[str], pages: list[list[Sequence[str]]], keys: int
) -> str:
    """A LaTeX table for the rows of each page. The first `keys` columns are text."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(_escaped, cells)) + r" \\"

    lines = []
    for is_later, rows in enumerate(pages):
        lines += [
            r"\begin{table}[tbp]",
            r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{_escaped('Continued.' if is_later else caption)}}}",
            *([] if is_later else [rf"\label{{tab:{name}}}"]),
            rf"\begin{{tabular}}{{{'l' * keys}{'r' * (len(header) - keys)}}}",
            *(r"\toprule", " & ".join(map(_stacked, header)) + r" \\", r"\midrule"),
            *map(line, rows),
            *(r"\bottomrule", r"\end{tabular}", r"\end{table}"),
        ]
    return "\n".join(lines) + "\n"


def _in_latin(text: str) -> str:
    text = _GREEK_WORD.sub(lambda word: anyascii(word[0]), text)
    return "".join(
        c if c in _SPECIAL or c in _ACCENTED else anyascii(c) if c.isprintable() else " "
        for c in text
    )


def _escaped(text: str) -> str:
    return "".join(_SPECIAL.get(letter, letter) for letter in _in_latin(text))


def _stacked(words: str) -> str:
    lines = textwrap.wrap(words, _HEADER_LETTERS, break_long_words=False)
    return (
        r"\shortstack[r]{" + r"\\".join(map(_escaped, lines)) + "}"
        if lines[1:]
        else _escaped(words)
    )


def _latex_document(parts: Sequence[str]) -> str:
    """A document that takes in the files of those names."""
    lines = [r"\documentclass{article}", r"\usepackage{booktabs}"]
    lines += [r"\addtolength{\textwidth}{4cm}\addtolength{\oddsidemargin}{-2cm}"]
    lines += [r"\begin{document}", *(rf"\input{{{name}}}\clearpage" for name in parts)]
    return "\n".join([*lines, r"\end{document}"]) + "\n"
