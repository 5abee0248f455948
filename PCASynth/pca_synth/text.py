"""Escaping and shortening users' text for file names, spreadsheets and tables."""

import csv
import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import count
from urllib.parse import unquote

from pca_synth import __version__
from pca_synth.errors import InputError

# File systems allow 255 bytes. The remainder is for suffixes such as `_0000.nii.gz`.
MAX_FILE_STEM_BYTES = 240
# Characters that some file system forbids or hides, Windows' device names, and literal percent-escapes.
_UNSAFE = re.compile(
    r'[\x00-\x1f<>:"/\\|?*]|^[. ]|[. ]$|%(?=[0-9A-F]{2})|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).', re.IGNORECASE
)
# Words end at punctuation, digits, a camelCase boundary, or the Chinese and Japanese characters for left and right.
_WORD = re.compile(r"[左右]|[^\W\d_](?:(?!(?<=[a-z])[A-Z])[^\W\d_左右])*")
# Only used to choose what `shorten_text` retains, so a false match is harmless.
_SIDE_STEMS = "link|recht|gauche|droit|izquierd|derech|esquerd|direit|sinist|de[sx]t|лев|слев|прав|справ"
_SIDE_WORD = re.compile(f"[lr]t?|left|right|[左右]|(?:{_SIDE_STEMS}).{{0,3}}", re.IGNORECASE)
_MAX_SIDE_WORD_LENGTH = 9
# Begins the ID that propagated contours have in place of a model's.
PROPAGATION_PREFIX = "propagation-"


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _percent_encode(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in _encode(text))


def _escape_unsafe(text: str) -> str:
    return _UNSAFE.sub(lambda match: _percent_encode(match[0]), text)


def shorten_text(text: str, max_length: int, measure_length: Callable[[str], int] = len) -> str:
    """`text` if its `measure_length` is within `max_length`, else `start~digest~end`.

    The digest keeps distinct texts distinct. The first side words of the omitted part are retained after it.
    """
    if measure_length(text) <= max_length:
        return text
    digest = hashlib.sha256(_encode(text)).hexdigest()[:8]
    words = list(_WORD.finditer(text))
    # A cut near either end of a word could leave a false side, as in "c|left" or "r|egion".
    forbidden_cuts = {
        index
        for word in words
        for index in range(word.start() + 1, word.end())
        if min(index - word.start(), word.end() - index) <= _MAX_SIDE_WORD_LENGTH
    }
    side_words = [word for word in words if _SIDE_WORD.fullmatch(word[0])]

    def build_candidate(end_length: int) -> str:
        start = next(index for index in range(end_length, -1, -1) if index not in forbidden_cuts)
        stop = next(index for index in count(len(text) - end_length) if index not in forbidden_cuts)
        omitted_sides = [word[0] for word in side_words if start <= word.start() < stop][:2]
        return "~".join([text[:start], digest, *omitted_sides, text[stop:]])

    candidates = map(build_candidate, range(min(len(text), max_length) // 2, -1, -1))
    return next(candidate for candidate in candidates if measure_length(candidate) <= max_length)


def shorten_for_file_name(text: str, max_bytes: int = MAX_FILE_STEM_BYTES) -> str:
    """`text`, shortened so that its escaped form has at most `max_bytes` in UTF-8."""
    return shorten_text(text, max_bytes, lambda candidate: len(_encode(_escape_unsafe(candidate))))


def to_file_name(text: str, max_bytes: int = MAX_FILE_STEM_BYTES) -> str:
    """`text` as one path component. `from_file_name` restores it, unless it was shortened to fit `max_bytes`."""
    return _escape_unsafe(shorten_for_file_name(text, max_bytes))


def to_distinct_file_names(texts: Iterable[str]) -> dict[str, str]:
    """`to_file_name` of each text, distinct also on file systems that ignore case and Unicode normalization.

    On a collision, leading characters are percent-encoded: `GTV` and `gtv` give `GTV` and `%67tv`.
    """
    file_names, used_keys = {}, set()
    for text in sorted(texts):
        shortened = shorten_for_file_name(text)
        for length in range(len(shortened) + 1):
            file_names[text] = _percent_encode(shortened[:length]) + _escape_unsafe(shortened[length:])
            if (key := unicodedata.normalize("NFD", file_names[text]).casefold()) not in used_keys:
                break
        used_keys.add(key)
    return file_names


def format_generator(model_id: str) -> str:
    """The product, version and model that predicted a contour, as file headers state them."""
    return f"PCASynth {__version__} model {model_id}"


def from_file_name(name: str) -> str:
    return unquote(name)


def to_spreadsheet_text(text: str) -> str:
    """Prefix an apostrophe to `text` that a spreadsheet would evaluate as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def from_spreadsheet_text(text: str) -> str:
    return text[1:] if text.startswith("'") and to_spreadsheet_text(text[1:]) == text else text


def format_cell(value: object) -> str:
    """Format `value` for display: floats are rounded and None is empty."""
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 2 else f"{value:,.1f}"
    return "" if value is None else str(value)


def split_structure_list(text: str, existing_names: Iterable[str] = ()) -> list[str]:
    """The names in a `--structures` value, which commas separate.

    A comma is part of a name if the name is in double quotes, or is one of `existing_names`.
    """
    try:
        parts = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    except csv.Error as error:
        raise InputError(f"The list of structures cannot be parsed ({error}). Separate the names by commas.") from error
    names_by_parts = {tuple(map(str.strip, name.split(","))): name for name in existing_names}
    max_part_count = max(map(len, names_by_parts), default=1)
    remaining, names = [part.strip() for part in parts], []
    while remaining:
        counts = range(min(max_part_count, len(remaining)), 1, -1)
        count = next((count for count in counts if tuple(remaining[:count]) in names_by_parts), 1)
        names.append(names_by_parts[tuple(remaining[:count])] if count > 1 else remaining[0])
        del remaining[:count]
    return list(filter(None, names))
