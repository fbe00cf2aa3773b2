"""What all figures share: panels, styles, and the files that each becomes."""

import base64
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from segrely.report.fonts import make_legible
from segrely.schemas.documents import json_text
from segrely.schemas.predictors import ENSEMBLE, SINGLE, kind_of
from segrely.schemas.reports import FigureData

# Okabe and Ito's colours, with markers that also tell the lines apart in grey.
BLUE, RED, GREEN, PINK, ORANGE, SKY = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
)
_PREDICTOR_STYLES = {SINGLE: (BLUE, "o"), ENSEMBLE: (RED, "s")}
_MOST_COLUMNS = 4


@dataclass(frozen=True, eq=False)
class Plot:
    name: str
    caption: str
    # The file that the data come from.
    source: str
    data: pd.DataFrame
    figure: Figure


def panels(
    titles: Sequence[str], y_label: str, *, height: float = 3.6, share_y: bool = True
) -> tuple[Figure, list[Axes]]:
    columns = min(len(titles), _MOST_COLUMNS)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(10, height * (0.25 + 0.75 * rows)), layout="constrained")
    grid = figure.subplots(rows, columns, sharey=share_y, squeeze=False)
    for axes in grid.flat[len(titles) :]:
        axes.remove()
    for axes, title in zip(grid.flat, titles, strict=False):
        axes.set_title(title, fontsize=11, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="0.92")
        axes.set_axisbelow(True)
    for axes in grid[:, 0]:
        axes.set_ylabel(y_label)
    return figure, list(grid.flat[: len(titles)])


def legend_above(figure: Figure) -> None:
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
    if signal.startswith("disagreement"):
        return GREEN, "^"
    return _PREDICTOR_STYLES.get(kind_of(predictor), (PINK, "D"))


def figure_files(
    plots: Iterable[Plot], provenance: Mapping[str, Any]
) -> tuple[dict[str, bytes], dict[str, dict[str, Any]]]:
    """Each figure's PNG, PDF and JSON by path, and by name what a page needs to show it."""
    files, shown = {}, {}
    for plot in plots:
        if provenance["synthetic"]:
            plot.figure.supxlabel("synthetic data", x=0.99, ha="right", size="small", color="0.45")
        spelled = [
            f" {latin} stands for {text}." for latin, text in make_legible(plot.figure).items()
        ]
        caption = plot.caption + "".join(spelled)
        # Once for both files, since laying it out takes longer than drawing it.
        plot.figure.set_dpi(160)
        ConstrainedLayoutEngine().execute(plot.figure)
        plot.figure.set_layout_engine(None)
        png = saved(plot.figure, "png", dpi=160)
        files[f"figures/{plot.name}.png"] = png
        files[f"figures/{plot.name}.pdf"] = saved(plot.figure, "pdf", dpi=160)
        data = plot.data.replace([math.inf, -math.inf], math.nan)
        rows = data.astype(object).where(data.notna(), None).to_dict("records")
        record = FigureData(plot.name, caption, plot.source, provenance, rows)
        files[f"figures/{plot.name}.json"] = json_text(record).encode()
        number = plot.name.partition("-")[0]
        shown[number] = {"uri": data_uri(png, "png"), "caption": caption, "name": plot.name}
    return files, shown


def file_names(figures: Iterable[str]) -> list[str]:
    return [f"figures/{name}.{ending}" for name in figures for ending in ("png", "pdf", "json")]


def saved(figure: Figure, kind: str, *, dpi: int) -> bytes:
    content = io.BytesIO()
    if kind == "jpeg":
        figure.savefig(content, format=kind, dpi=dpi, pil_kwargs={"quality": 92, "subsampling": 0})
    else:
        # Without a date, equal results give equal files.
        figure.savefig(content, format=kind, dpi=dpi, metadata={"CreationDate": None})
    return content.getvalue()


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
