"""What all figures share: panels, styles, fonts, and the files that each becomes."""

import base64
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import pandas as pd
from anyascii import anyascii
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

from segrely.core.task.task import Task
from segrely.core.task.units import OF_VOLUMES
from segrely.schemas.documents import json_text
from segrely.schemas.predictors import ENSEMBLE, SINGLE, kind_of
from segrely.schemas.results.metrics import in_units
from segrely.schemas.results.run_records import FigureData

# Okabe and Ito's colours, with markers that also tell the lines apart in grey.
BLUE, RED, GREEN = "#0072B2", "#D55E00", "#009E73"
PINK, ORANGE, SKY = "#CC79A7", "#E69F00", "#56B4E9"
_PREDICTOR_STYLES = {SINGLE: (BLUE, "o"), ENSEMBLE: (RED, "s")}
_MOST_COLUMNS = 4
_USUAL_FONT = "DejaVu Sans"

# A caption, the data that are drawn, and their figure.
Drawn = tuple[str, pd.DataFrame, Figure]


@dataclass(frozen=True, eq=False)
class Plot:
    """A figure with all that its files hold."""

    name: str
    # The file that the data come from.
    source: str
    caption: str
    data: pd.DataFrame
    figure: Figure


def panels(
    titles: Sequence[str], y_label: str, *, height: float = 3.6, share_y: bool = True
) -> tuple[Figure, list[Axes]]:
    """A new figure with a panel for each title, in rows of at most four."""
    columns = min(len(titles), _MOST_COLUMNS)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(10, height * (0.25 + 0.75 * rows)), layout="constrained")
    grid = figure.subplots(rows, columns, sharey=share_y, squeeze=False)
    for axes in grid.flat[len(titles) :]:
        axes.remove()
    for axes, title in zip(grid.flat, titles, strict=False):
        axes.set_title(title, fontsize=11, parse_math=False)
        lighten(axes)
    for axes in grid[:, 0]:
        axes.set_ylabel(y_label)
    return figure, list(grid.flat[: len(titles)])


def lighten(axes: Axes) -> None:
    """Give a panel half a frame, and a faint grid behind its data."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)


def legend_above(figure: Figure) -> None:
    """Give a figure one legend for all its panels."""
    found: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        found |= dict(zip(labels, handles, strict=True))
    most = 4 if max(map(len, found), default=0) < 25 else 3
    layout: dict[str, Any] = {"loc": "outside upper center", "ncols": min(len(found), most)}
    legend = figure.legend(list(found.values()), list(found), frameon=False, **layout)
    for text in legend.get_texts():
        text.set_parse_math(False)


def style(predictor: str, signal: str = "uncertainty") -> tuple[str, str]:
    """The colour and marker of a predictor's signal."""
    if signal.startswith("disagreement"):
        return GREEN, "^"
    return _PREDICTOR_STYLES.get(kind_of(predictor), (PINK, "D"))


def figure_files(
    plots: Iterable[Plot], provenance: Mapping[str, Any], task: Task, names: Sequence[str] = ()
) -> tuple[dict[str, bytes], dict[str, dict[str, Any]]]:
    """Each figure's PNG, PDF and JSON by path, and by name what a page needs to show it.

    They are put into the task's words, but for users' `names`.
    """
    files, shown = {}, {}
    for plot in plots:
        if provenance["synthetic"]:
            plot.figure.supxlabel("synthetic data", x=0.99, ha="right", size="small", color="0.45")
        put_in_words(plot.figure, task, names)
        spelled = [
            f" {latin} stands for {text}." for latin, text in make_legible(plot.figure).items()
        ]
        caption = task.worded(plot.caption, names) + "".join(spelled)
        # Once for both files, since laying it out takes longer than drawing it.
        plot.figure.set_dpi(160)
        ConstrainedLayoutEngine().execute(plot.figure)
        plot.figure.set_layout_engine(None)
        png = saved(plot.figure, "png", dpi=160)
        files[f"figures/{plot.name}.png"] = png
        files[f"figures/{plot.name}.pdf"] = saved(plot.figure, "pdf", dpi=160)
        data = in_units(plot.data, task.units).replace([math.inf, -math.inf], math.nan)
        rows = data.astype(object).where(data.notna(), None).to_dict("records")
        record = FigureData(plot.name, caption, plot.source, provenance, rows)
        files[f"figures/{plot.name}.json"] = json_text(record).encode()
        number = plot.name.partition("-")[0]
        shown[number] = {"uri": data_uri(png, "png"), "caption": caption, "name": plot.name}
    return files, shown


def put_in_words(figure: Figure, task: Task, names: Sequence[str] = ()) -> None:
    """Put a figure's titles and labels into the task's words. Ticks keep theirs."""
    for each in figure.findobj(Text) if task.units != OF_VOLUMES else ():
        each.set_text(task.worded(each.get_text(), names))


def file_names(figures: Iterable[str]) -> list[str]:
    """The paths of the files that figures of these names become."""
    return [f"figures/{name}.{ending}" for name in figures for ending in ("png", "pdf", "json")]


def saved(figure: Figure, kind: str, *, dpi: int) -> bytes:
    """A figure as the bytes of a file of that kind, such as "png"."""
    content = io.BytesIO()
    if kind == "jpeg":
        figure.savefig(content, format=kind, dpi=dpi, pil_kwargs={"quality": 92, "subsampling": 0})
    else:
        # Without a date, equal results give equal files.
        figure.savefig(content, format=kind, dpi=dpi, metadata={"CreationDate": None})
    return content.getvalue()


def data_uri(content: bytes, kind: str) -> str:
    """A picture as an address that holds it, so that a page needs no other file."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def make_legible(figure: Figure) -> dict[str, str]:
    """Give each text an installed font that has its letters, or else Latin letters for them.

    Returns the texts that were so spelled, by their new spelling.
    """
    spelled: dict[str, str] = {}

    def legible(text: str) -> str:
        if _families(text):
            return text
        latin = "".join(c if _has(_USUAL_FONT, c) else anyascii(c) or "?" for c in text)
        spelled[latin] = text
        return latin

    # A tick's text is made anew from its formatter each time that it is drawn.
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        labels = axis.get_major_formatter().format_ticks(list(places := axis.get_majorticklocs()))
        if not all(_has(_USUAL_FONT, label) for label in labels):
            axis.set_ticks(places, list(map(legible, labels)))
    for each in figure.findobj(Text):
        if not _has(_USUAL_FONT, text := each.get_text()):
            each.set_text(text := legible(text))
            each.set_fontfamily(_families(text))
    return spelled


@cache
def _families(text: str) -> list[str]:
    """The fonts that together have a text's letters. Empty if the installed ones do not."""
    if not (lacking := "".join(c for c in text if not _has(_USUAL_FONT, c))):
        return [_USUAL_FONT]
    # The last resort has a box for every letter.
    names = sorted(
        {f.name for f in font_manager.fontManager.ttflist if "Last Resort" not in f.name}
    )
    return next(([_USUAL_FONT, name] for name in names if _has(name, lacking)), [])


def _has(family: str, text: str) -> bool:
    return text.isascii() or all(c == "\n" or ord(c) in _letters_of(family) for c in text)


@cache
def _letters_of(family: str) -> frozenset[int]:
    font = next(each for each in font_manager.fontManager.ttflist if each.name == family)
    try:
        return frozenset(FT2Font(font.fname).get_charmap())
    except (OSError, RuntimeError):
        return frozenset()
