"""What is said for a piece of Markdown."""

import re
import unicodedata

LINE_MARKS = re.compile(r"^\s*(?:(?:#{1,6}|[-*+•]|\[[ xX]\])\s+|>\s*)+")
REWRITES = [
    (re.compile(r"!?\[([^\[\]]*)\]\([^()\s]*\)"), r"\1"),  # a link or an image: its label
    (re.compile(r"</?(?:b|i|u|p|br|em|strong|code|sub|sup)\s*/?>"), " "),
    (re.compile(r"(?<=\d)\*(?=\d)"), " * "),  # a product, not emphasis
    (re.compile(r"\*{2,}|(?<!\S)\*(?=\S)|(?<=\S)\*|~~|`"), ""),
    # Piper would take [[this]] for phonemes.
    (re.compile(r"[_\[\]\\]"), " "),
    (re.compile(r"^\s*\||\|\s*$"), ""),
    (re.compile(r"\s*\|\s*"), ", "),  # between a table's cells
]


def spoken_form(text: str, *, starts_line: bool) -> str:
    """Empty if there is nothing to say."""
    if starts_line:
        text = LINE_MARKS.sub("", text)
    for pattern, replacement in REWRITES:
        text = pattern.sub(replacement, text)
    text = "".join(" " if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)
    return " ".join(text.split()) if any(c.isalnum() for c in text) else ""
