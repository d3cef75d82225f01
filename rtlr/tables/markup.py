"""A table of text as Markdown or LaTeX, in which no cell can be taken for markup."""

import re

import pandas as pd

_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*`"}  # Each means something after \\ or another sign.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def _rows(table: pd.DataFrame) -> list[list[str]]:
    return [[" ".join(str(cell).split()) for cell in row] for row in (table, *table.to_numpy())]


def as_markdown(table: pd.DataFrame) -> str:
    rows = [[re.sub(r"[\\`*_\[\]<>|~&$!#:@]", r"\\\g<0>", c) for c in row] for row in _rows(table)]
    rows.insert(1, ["---"] * table.shape[1])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def as_latex(table: pd.DataFrame) -> str:
    """It needs the package booktabs."""
    head, *body = (
        " & ".join(re.sub("-(?=-)", "-{}", cell.translate(_LATEX)) for cell in row) + r" \\"
        for row in _rows(table)
    )
    lines = [r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join([rf"\begin{{tabular}}{{{'l' * table.shape[1]}}}", *lines])
