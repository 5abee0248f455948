"""Mapping the spellings of a structure to its standard name."""

import colorsys
import re
import unicodedata
import zlib
from collections.abc import Iterable, Sequence

from pca_synth.cohort.organs import (
    AIR_CONTAINING_ORGANS,
    ANATOMICAL_STRUCTURE,
    BOTH_SIDES,
    ORGANS,
    SIDES,
    TISSUE,
    UNIONS,
    Organ,
)
from pca_synth.errors import InputError
from pca_synth.io.roi import Appearance
from pca_synth.settings import NameSettings

_SIDE_WORDS = {"L": ("l", "lt", "left"), "R": ("r", "rt", "right")}
_SIDE_OF_WORD = {word: side for side, words in _SIDE_WORDS.items() for word in words}
# Other marks change a name's meaning: `SpinalCord+5` is an expansion, `Brainstem~` a part, `_Lens_L` a helper.
_SEPARATORS = re.compile(r"(?<=.)_|[\s\-.,()\[\]]")


def _normalise_spelling(name: str) -> str:
    return _SEPARATORS.sub("", unicodedata.normalize("NFKC", name).strip().casefold())


def _index_known_structures() -> dict[str, tuple[str, Organ, str | None]]:
    """By normalised spelling: the standard name, the organ and its side. Only whole names ever match."""
    known: dict[str, tuple[str, Organ, str | None]] = {}
    for organ in ORGANS:
        for spelling in (_normalise_spelling(organ.name), *organ.spellings):
            if not organ.paired:
                known[spelling] = organ.name, organ, None
                continue
            for word, side in _SIDE_OF_WORD.items():
                for sided in (word + spelling, spelling + word, spelling.replace("gland", word + "gland")):
                    if sided != spelling:
                        known[sided] = f"{organ.name}_{side}", organ, side
    return known


_KNOWN = _index_known_structures()


def is_known_structure(name: str) -> bool:
    return _normalise_spelling(name) in _KNOWN


def is_paired_organ(name: str) -> bool:
    return is_known_structure(name) and _KNOWN[_normalise_spelling(name)][1].paired


def is_solid_organ(name: str) -> bool:
    """Whether `name` is a built-in structure that contains no air."""
    return is_known_structure(name) and _KNOWN[_normalise_spelling(name)][0] not in AIR_CONTAINING_ORGANS


class Naming:
    """The built-in names, with a user's aliases and unions on top."""

    def __init__(self, settings: NameSettings | None = None) -> None:
        settings = settings or NameSettings()
        self._names = {spelling: known[0] for spelling, known in _KNOWN.items()}
        alias_targets: dict[str, str] = {}
        for name, aliases in settings.aliases.items():
            # A built-in spelling listed as its own alias is set apart from the built-in structure.
            target = name if name in aliases else self.standardise_name(name)
            for alias in (name, *aliases):
                if alias_targets.setdefault(_normalise_spelling(alias), target) != target:
                    raise InputError(f"The settings make '{alias}' an alias of two structures. Keep one.")
        self._names |= alias_targets
        self._unions = {
            self.standardise_name(name): tuple(map(self.standardise_name, members))
            for name, members in settings.unions.items()
        }
        if not all(self._unions.values()):
            raise InputError("A union in the settings has no members. List them, or remove it.")

    def standardise_name(self, name: str) -> str:
        """The standard name, or `name` itself if it is not known."""
        return self._names.get(_normalise_spelling(name)) or unicodedata.normalize("NFC", name)

    def get_unions(self, requested: Sequence[str] | None) -> dict[str, tuple[str, ...]]:
        return {name: members for name, members in UNIONS.items() if name in (requested or ())} | self._unions

    def add_union_members(self, requested: Sequence[str]) -> set[str]:
        names = set(requested)
        for name, members in reversed(self.get_unions(requested).items()):
            if name in names:
                names.update(members)
        return names


def split_side(name: str) -> tuple[tuple[str, ...], str | None]:
    """A name's other words, and "L" or "R" if it names a side."""
    words = [word.lower() for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name) if word]
    sides = {_SIDE_OF_WORD[word] for word in words if word in _SIDE_OF_WORD}
    return tuple(word for word in words if word not in _SIDE_OF_WORD), sides.pop() if len(sides) == 1 else None


def find_contralateral(name: str, candidates: Iterable[str]) -> str | None:
    """The other side's name: None if `name` has no side, and empty if that side is not in `candidates`."""
    words, side = split_side(name)
    if side is None:
        return None
    return next((other for other in candidates if split_side(other) == (words, "R" if side == "L" else "L")), "")


def get_appearance(name: str) -> Appearance:
    if name != _KNOWN.get(_normalise_spelling(name), ("",))[0]:
        return Appearance(colorsys.hsv_to_rgb(zlib.crc32(name.encode()) * 0.618 % 1, 0.65, 0.9), TISSUE, TISSUE)
    _, organ, side = _KNOWN[_normalise_spelling(name)]
    hue, saturation, value = colorsys.rgb_to_hsv(*(level / 255 for level in bytes.fromhex(organ.colour[1:])))
    # The two sides differ in colour, so that a swap shows.
    colour = colorsys.hsv_to_rgb((hue - 0.09 * (side == "R")) % 1, saturation, value)
    modifier = SIDES[side] if side else BOTH_SIDES if name in UNIONS else None
    return Appearance(colour, ANATOMICAL_STRUCTURE, organ.code, modifier, "EXTERNAL" if name == "Body" else "ORGAN")
