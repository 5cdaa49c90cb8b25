"""Hides the credentials in URIs, so that no log, recipe or checkpoint holds them.

People paste passwords unescaped, so one may hold `/`, `?`, `@` or `&`, and in a lone URI a space.
Where a URI can be read in two ways, what either reading takes for a secret is hidden.
"""

import re
from collections.abc import Iterator
from urllib.parse import unquote

_SECRET_NAME = r"\w{0,40}(?:pass|pwd|secret|token|key|auth|credential|sig|odbc_connect)\w{0,40}"


def _secret_spans(text: str) -> Iterator[tuple[int, int]]:
    character = "." if re.match(r"[\w+.-]+://", text) else r"\S"
    parameter = rf"[?&;]{_SECRET_NAME}=((?:(?!&\w+=){character})+)"
    user = rf"://(?!/)([^\s/?]*[:@](?:{character}*(?=@))|[^\s/?]+(?=@))"
    for pattern in (parameter, user):
        yield from (found.span(1) for found in re.finditer(pattern, text, re.IGNORECASE))


def without_password(text: str) -> str:
    """Hides the credentials of any URI in `text`."""
    shown, done = "", 0
    for start, end in sorted(_secret_spans(text)):
        shown += f"{text[done:start]}***" if start > done else ""
        done = max(done, end)
    return shown + text[done:]


def without_secrets_of(uri: str, text: str) -> str:
    """Also hides pieces of `uri`'s credentials, which a parser's error may quote by themselves."""
    text = without_password(text)
    for start, end in _secret_spans(uri):
        for piece in re.findall(r"[^\W_]+", f"{uri[start:end]} {unquote(uri[start:end])}"):
            text = re.sub(rf"(?<![^\W_]){piece}(?![^\W_])", "***", text, flags=re.IGNORECASE)
    return text
