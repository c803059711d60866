"""Highlighted source and diffs, within a budget: a large model's report must still open at once."""

from __future__ import annotations

import difflib
from functools import cache
from itertools import groupby
from typing import Any

from markupsafe import Markup, escape
from pygments import format as format_tokens
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.token import Token

from gk_backend.inspector.quantities import clipped

#: Characters of source that one graph gets highlighted. The rest is shown plain.
HIGHLIGHTED = 40_000
MOST_DIFF_LINES, LONGEST_DIFF_LINE = 200, 200
_COLOURED = (Token.Comment, Token.Keyword, Token.Literal, Token.Generic, Token.Name.Function, Token.Name.Decorator)
_FORMATTER = HtmlFormatter(nowrap=True, classprefix="gk-")
_lexer = cache(get_lexer_by_name)


class Highlighter:
    def __init__(self) -> None:
        self._budget = HIGHLIGHTED

    def __call__(self, text: str, language: str) -> Markup:
        if language != "diff":  # which costs next to nothing
            if len(text) > self._budget:
                return escape(text.rstrip())
            self._budget -= len(text)
        tokens = ((_coloured(token), part) for token, part in _lexer(language).get_tokens(text))
        return Markup(format_tokens(tokens, _FORMATTER).rstrip())


@cache
def _coloured(token: Any) -> Any:
    """Spans around names and punctuation would triple the size of the page."""
    return token if any(token in kind for kind in _COLOURED) else Token.Text


def diff(before: str, after: str) -> tuple[list[str], str]:
    """The lines of a unified diff, and a summary of them."""
    if before == after:
        return [], "no change"
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=2, lineterm=""))[2:]
    added, removed = (sum(line.startswith(sign) for line in lines) for sign in "+-")
    return lines, f"+{added:,} -{removed:,}"


def excerpt(lines: list[str]) -> str:
    """Long runs are cut short, so that a rewrite of the whole graph shows the start of both the old and the new."""
    kept: list[str] = []
    for _, group in groupby(lines, key=lambda line: line[:1]):
        kept += _head(list(group), MOST_DIFF_LINES * 2 // 5 if len(lines) > MOST_DIFF_LINES else MOST_DIFF_LINES)
    return "\n".join(clipped(line, LONGEST_DIFF_LINE) for line in _head(kept, MOST_DIFF_LINES))


def _head(lines: list[str], most: int) -> list[str]:
    return lines[:most] + ["@@ and more; the graph's `texts` hold all of the IR @@"] * (len(lines) > most)
