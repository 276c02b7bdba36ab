"""Remove secrets from settings and URLs before they are saved, shown or sent. This module imports no torch."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_plus

# A name is judged by its last word, so `api_key` and `X-Amz-Signature` are secret and `eos_token_id` is not.
_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|apikey|credential|authorization|cookie|signature)s?$"
    r"|(^|_)(keys?|pass|pwd|auth|sig|headers)$"
)
# Names that end in "token" and stand for entries of a vocabulary.
_VOCABULARY_NAME = re.compile(r"(^|_)(bos|eos|eot|unk|sep|pad|cls|mask|image|video|audio|special|stop|added)_tokens?$")

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,31}://"
_URL = re.compile(rf"{_SCHEME}\S+")
# People leave `/`, `#` and `@` unescaped in a password. An `@` after a host, or a host and a port, is part of the path.
_LOGIN = re.compile(rf"^({_SCHEME})(?:[^/:\[]*:(?!\d+/).*@|[^/]*@)")
_LOGIN_WITHOUT_SCHEME = re.compile(r"[^\s/:@]+:(?!//)\S*@([^\s@]+)")


def is_secret(name: object, value: object) -> bool:
    """Return whether the setting `name` holds a secret. A flag or a number, such as `token=True`, never does."""
    if not isinstance(name, str) or value is None or isinstance(value, bool | int | float):
        return False
    if isinstance(value, list | tuple) and all(isinstance(item, int) for item in value):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY_NAME.search(words)


def redact_url(url: str) -> str:
    """Return `url` without its `user:password@` and without the query parameters that hold a secret."""
    if match := _LOGIN_WITHOUT_SCHEME.fullmatch(url):
        return match[1]
    address, _, query = _LOGIN.sub(r"\1", url).partition("?")
    kept = [pair for pair in query.split("&") if not is_secret(unquote_plus(pair.partition("=")[0]), pair)]
    return f"{address}?{'&'.join(kept)}" if any(kept) else address


def redact_text(text: str) -> str:
    """Return a message with every URL in it redacted."""
    return _URL.sub(lambda match: redact_url(match[0]), text)


def redact(value: Any) -> Any:
    """Return a copy of nested settings without the entries that hold a secret, and with their URLs redacted.

    Entries are left out, not masked, so that the result can be used as settings again. Prose that only mentions a URL,
    such as a system prompt, is unchanged.
    """
    if isinstance(value, Mapping):
        return {name: redact(item) for name, item in value.items() if not is_secret(name, item)}
    if type(value) in (list, tuple):
        return type(value)(redact(item) for item in value)
    if isinstance(value, str) and (_URL.fullmatch(value) or _LOGIN_WITHOUT_SCHEME.fullmatch(value)):
        return redact_url(value)
    return value
