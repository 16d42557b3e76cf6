"""Merge a preset, a file and ``--set`` into validated settings, or report the first invalid key."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from segcrf.runtime.errors import SegcrfError, format_list


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse ``key=value`` strings into nested settings. A value is TOML, or else a bare string."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals_sign, text = assignment.partition("=")
        if not equals_sign:
            raise SegcrfError(f"--set {assignment} has no value. Write --set key=value.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        settings = merge_settings(settings, {key.strip(): value})
    return settings


def merge_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `layers`, of which later ones take precedence.

    A key is ``section``, ``section.setting`` or ``section.setting.entry``. A table under ``section`` replaces only
    the settings that it names; a table under ``section.setting`` replaces that whole setting.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        for dotted_key, value in layer.items():
            section_name, *subkeys = dotted_key.split(".", 2)
            section = _get_table(merged, section_name)
            match subkeys:
                case [setting, entry]:
                    value = {setting: _get_table(section, setting) | {entry: value}}
                case [setting]:
                    value = {setting: value}
            merged[section_name] = section | value if isinstance(value, dict) else value
    return merged


def _get_table(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    return settings[key] if isinstance(settings.get(key), dict) else {}


def flatten_settings(config: BaseModel) -> dict[str, Any]:
    """Return each setting under its ``section.setting`` key."""
    settings: dict[str, Any] = {}
    for name, value in config.model_dump().items():
        if isinstance(value, dict):
            settings |= {f"{name}.{key}": setting for key, setting in value.items()}
        else:
            settings[name] = value
    return settings


def validate_settings[Config: BaseModel](schema: type[Config], settings: Mapping[str, Any], source: object) -> Config:
    """Return `settings` as a `schema`, or raise an error that names the first invalid key and its `source`."""
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        problems = error.errors()
    known_keys = _list_keys(schema)
    location = [str(part) for part in problems[0]["loc"]]
    if problems[0]["type"] == "extra_forbidden":
        key = ".".join(location)
        raise SegcrfError(f"Unknown setting {key} in {source}. {_suggest_keys(key, known_keys)}")
    key = next((key for key in (".".join(location[:2]), *location[:1]) if key in known_keys), ".".join(location))
    # A union reports one problem for each member type, and our own validators' messages are the most specific.
    problem = next((problem for problem in problems if problem["type"] == "value_error"), problems[0])
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", f"{problem['input']!r} should")
    subject = f"setting {key}" if key else "setting"
    raise SegcrfError(f"Invalid {subject} in {source}: {reason}.")


def _suggest_keys(unknown_key: str, known_keys: list[str]) -> str:
    suffix = "." + unknown_key.rpartition(".")[2]
    similar = [key for key in known_keys if key.endswith(suffix)] or difflib.get_close_matches(
        unknown_key, known_keys, 1
    )
    return f"Did you mean {' or '.join(similar)}?" if similar else f"The settings are {format_list(known_keys, 50)}."


def _list_keys(schema: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        arguments = get_args(field.annotation)
        field_type = arguments[0] if type(None) in arguments else field.annotation
        if isinstance(field_type, type) and issubclass(field_type, BaseModel):
            keys += [f"{name}.{key}" for key in _list_keys(field_type)]
        else:
            keys.append(name)
    return keys
