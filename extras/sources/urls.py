"""Hide the parts of a URL that may be secret: its user and password, its query and its fragment.

The options hold only the form that is shown, as in https://***@host/rows.jsonl?***. So no report, error or record can
leak the rest, which only remote.py reads.
"""

import os
import re
from typing import Any

from support import UserError
from support.command_line import Settings, spellings
from support.options import Options

# A URL in one of these is part of the user's text.
_TEXTS = """prompt system chat_template_kwargs data_formatter_template response_template instruction_template
    add_tokens add_special_tokens"""

_MARK = "***"
_MARKED = re.compile(r"(?<=/)\*\*\*\d*@|\?\*\*\*\d*(?=$|::)")
_BETWEEN_LINKS = re.compile(r"(::(?=\w+://)|::-?[\d.]+(?:e-?\d+)?$)")  # fsspec's chains of URLs, and SOURCE::N
_URL = re.compile(
    r"""(?P<start> .*? (?: :// | https?:/(?!/) ))  # a Path makes one slash of two
        (?: (?P<user> [^/?\#]* | [^/?\#:\[]* : (?!\d+[/?\#]) [^@]* (?:@[^/?\#]*)? ) @ )?  # a password may have a slash
        (?P<place> .*)""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_QUERY = re.compile(r"(?P<query>[?#].+)", re.DOTALL)
# Outside HTTP, a ? may be a glob's, and a # part of a name. They start a query only after a file's ending, or before =.
_QUERY_AMONG_GLOBS = re.compile(r"(?:\.\w+(?=[?#])|(?=[?#][^/]*=))(?P<query>.{2,})", re.DOTALL)


class Url(str):
    """A URL as it is shown. Any string that is made from it, and any copy, lacks the address."""

    address: str

    def __str__(self) -> str:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str.__str__(self),)

    def removesuffix(self, suffix: str, /) -> "Url":
        """Keep the address when the N of SOURCE::N is taken off."""
        return _url(super().removesuffix(suffix), self.address.removesuffix(suffix))


def _url(shown: str, address: str) -> Url:
    url = Url(shown)
    url.address = address
    return url


def hidden_in(given: Settings, kind: type[Options]) -> Settings:
    """Return these options with a `Url` for each URL that has a secret. A script's own options are left as they are."""
    alike: dict[str, list[str]] = {}  # the addresses that would be shown in one way

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: hidden(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [hidden(item) for item in value]
        if not isinstance(value, str | os.PathLike):
            return value
        address = str(value)
        shown = _masked(address, _MARK)
        if shown == _MARKED.sub(lambda mark: re.sub(r"\d", "", mark[0]), address):  # it has no secret, or none left
            return value

        # URLs that differ only in a secret are told apart by a number, since a hash would let a password be guessed.
        others = alike.setdefault(shown, [])
        if address not in others:
            others.append(address)
        number = others.index(address) + 1
        return _url(_masked(address, f"{_MARK}{number}") if number > 1 else shown, address)

    left_alone = {*_TEXTS.split(), *spellings(kind).keys() - spellings(Options).keys()}
    return {name: value if name in left_alone else hidden(value) for name, value in given.items()}


def address_of(url: str) -> str:
    """Return the whole URL, to download from."""
    address = url.address if isinstance(url, Url) else url
    if _MARKED.search(address):
        problem = f"{url} is how a run records a URL, with {_MARK} in place of its password or query"
        raise UserError(f"{problem}. Give the whole URL again: a flag such as --data overrides the --config.")
    return address


def without_secrets(text: str) -> str:
    return _masked(text, "")


def parts(link: str) -> tuple[str, str, str, str]:
    """Return a URL's scheme with its slashes, its user and password, its host and path, and its query and fragment."""
    found = _URL.fullmatch(link)
    if not found or found["start"].lower() == "file://":
        return "", "", link, ""
    start, user, place = found.groups("")
    is_http = re.search(r"https?:/+$", start, re.IGNORECASE)
    query = (_QUERY if is_http else _QUERY_AMONG_GLOBS).search(place)
    cut = query.start("query") if query else len(place)
    return start, user, place[:cut], place[cut:]


def _masked(text: str, mark: str) -> str:
    """Put `mark` in place of each secret part. An empty mark leaves no trace of them."""
    shown = ""
    for link in _BETWEEN_LINKS.split(text):
        start, user, place, query = parts(link)
        user = f"{mark}@" if user and mark else ""
        query = f"?{mark}" if query and mark else ""
        if start:  # two URLs may have been typed as one value
            place = _masked(place, mark)
        shown += start + user + place + query
    return shown
