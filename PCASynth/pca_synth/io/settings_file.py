"""Settings from a recipe, a TOML file and arguments, validated."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pca_synth.errors import InputError
from pca_synth.settings import ACCURATE_REGISTRATION, RECIPES, Settings

SettingsOverrides = dict[str, Any]
"""The settings that a user chose, is_nested as in the TOML file. The recipe supplies the rest."""

SettingsSource = str | Path | Mapping[str, Any] | None

_SETTINGS_ADAPTER = TypeAdapter(Settings)


def merge_overrides(base: Mapping[str, Any], changes: Mapping[str, Any]) -> SettingsOverrides:
    result = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merge_overrides(result[key], value) if is_nested else value
    return result


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{path} is not a TOML file in UTF-8: {error}. Correct it.") from error


def read_overrides(source: SettingsSource, **arguments: Any) -> SettingsOverrides:
    """The overrides in a TOML file or a mapping, updated with the arguments that are not None."""
    argument_overrides = {key: value for key, value in arguments.items() if value is not None}
    resolve_settings(argument_overrides, "The arguments")
    if source is None or isinstance(source, Mapping):
        overrides, origin = dict(source or {}), "The settings"
    else:
        overrides, origin = read_toml(Path(source)), str(source)
    resolve_settings(overrides, origin)
    return overrides | argument_overrides


def resolve_settings(overrides: Mapping[str, Any], origin: str = "The settings") -> Settings:
    defaults, registration = RECIPES.get(str(overrides.get("recipe")), {}), overrides.get("registration")
    if isinstance(registration, Mapping) and registration.get("mode") == "accurate":
        defaults = merge_overrides(defaults, {"registration": ACCURATE_REGISTRATION})
    try:
        return _SETTINGS_ADAPTER.validate_python(merge_overrides(defaults, overrides))
    except ValidationError as error:
        raise InputError(
            f"{origin}: {format_validation_error(error)}. docs/settings.md lists the valid settings."
        ) from error


def format_validation_error(error: ValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))}: "
        + (
            "no such setting"
            if problem["type"] in ("unexpected_keyword_argument", "extra_forbidden")
            else problem["msg"]
        )
        for problem in error.errors()[:5]
    )
