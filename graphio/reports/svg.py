"""What the SVG reports share."""

from __future__ import annotations

import re
from collections.abc import Sequence
from html import escape


def svg_text(text: str) -> str:
    """XML can hold no control character, even escaped."""
    return escape(re.sub("[\x00-\x1f\ufffe\uffff]", "?", text))


def svg_page(width: int, height: int, body: Sequence[str]) -> str:
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" '
        f'height="{height}" font-family="sans-serif" font-size="11">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *body, "</svg>\n"])
