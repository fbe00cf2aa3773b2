"""Text and tables as LaTeX that pdflatex compiles with booktabs alone."""

import textwrap
from collections.abc import Sequence

from anyascii import anyascii

_SPECIAL = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"},
    # After the end of a row, these would be taken for its options. Two hyphens would be a dash.
    **{sign: f"{{{sign}}}" for sign in "[]*-`"},
    **{"−": "$-$", "–": "--", "×": r"$\times$", "\n": " ", "\r": " "},
}
# Those that the default font encoding has. Other letters are spelled in Latin ones.
_ACCENTED = "àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿßÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝ"
_ROWS_A_PAGE, _HEADER_LETTERS = 42, 15


def escaped(text: str) -> str:
    plain = "".join(
        c if c in _SPECIAL or c in _ACCENTED else anyascii(c) if c.isprintable() else " "
        for c in text
    )
    return "".join(_SPECIAL.get(letter, letter) for letter in plain)


def latex_table(
    name: str, caption: str, header: Sequence[str], rows: Sequence[Sequence[str]], keys: int
) -> str:
    """The first `keys` columns are text. A long table goes on in further ones, a page each."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(escaped, cells)) + r" \\"

    lines = []
    for first in range(0, len(rows), _ROWS_A_PAGE):
        lines += [
            r"\begin{table}[tbp]",
            r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{escaped('Continued.' if first else caption)}}}",
            *([] if first else [rf"\label{{tab:{name}}}"]),
            rf"\begin{{tabular}}{{{'l' * keys}{'r' * (len(header) - keys)}}}",
            *(r"\toprule", " & ".join(map(_stacked, header)) + r" \\", r"\midrule"),
            *map(line, rows[first : first + _ROWS_A_PAGE]),
            *(r"\bottomrule", r"\end{tabular}", r"\end{table}"),
        ]
    return "\n".join(lines) + "\n"


def _stacked(words: str) -> str:
    lines = textwrap.wrap(words, _HEADER_LETTERS, break_long_words=False)
    return (
        r"\shortstack[r]{" + r"\\".join(map(escaped, lines)) + "}" if lines[1:] else escaped(words)
    )


def latex_document(parts: Sequence[str]) -> str:
    """It takes in the files of those names."""
    lines = [r"\documentclass{article}", r"\usepackage{booktabs}"]
    lines += [r"\addtolength{\textwidth}{4cm}\addtolength{\oddsidemargin}{-2cm}"]
    lines += [r"\begin{document}", *(rf"\input{{{name}}}\clearpage" for name in parts)]
    return "\n".join([*lines, r"\end{document}"]) + "\n"
