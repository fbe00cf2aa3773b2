import io
import warnings

import pytest
from matplotlib.figure import Figure

from segrely.report.common import drawing


@pytest.mark.parametrize("has_font", [True, False])
def test_a_name_in_any_script_is_drawn(monkeypatch, has_font):
    # Matplotlib's own fonts lack Chinese, and one of them has these letters.
    name, latin = ("\N{CIRCLED LATIN CAPITAL LETTER A}", None) if has_font else ("北京", "BeiJing")
    bundled = [f for f in drawing.font_manager.fontManager.ttflist if "mpl-data" in f.fname]
    monkeypatch.setattr(drawing.font_manager.fontManager, "ttflist", bundled)
    drawing._families.cache_clear()
    figure = Figure()
    axes = figure.subplots()
    axes.set(title=name, yticks=[0, 1], yticklabels=[name, "Zürich"])
    assert drawing.make_legible(figure) == ({latin: name} if latin else {})
    with warnings.catch_warnings(action="error"):
        figure.canvas.print_figure(io.BytesIO(), format="png")
    assert [text.get_text() for text in axes.get_yticklabels()] == [latin or name, "Zürich"]
    assert axes.get_title() == (latin or name)
