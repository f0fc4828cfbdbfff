"""Escaping of users' text for Markdown pages."""

import re

_MARKDOWN_SPECIAL = re.compile(
    r"[\\`*|<>\[\]&~$]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # an underscore inside a word is not emphasis
)


def escape_unprintable(text: str) -> str:
    """Escape line breaks, terminal control codes and undecodable bytes, all of which a path may contain."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", escape_unprintable(text))
