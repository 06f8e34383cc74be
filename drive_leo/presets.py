"""Reading YAML settings, shipped or a user's, and laying `key=value` overrides on them."""

import copy
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from drive_leo.errors import DriveLeoError, did_you_mean
from drive_leo.storage.files import check_version

SETTINGS_FORMAT_VERSION = 1


def shipped_folder(kind: str) -> Path:
    return Path(str(resources.files("drive_leo.configs"))) / kind


def shipped_names(kind: str) -> list[str]:
    return sorted(path.stem for path in shipped_folder(kind).glob("*.yaml"))


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would keep the last in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DriveLeoError(f"{path}{line}: {error.problem}; mend the YAML.") from None
    except yaml.YAMLError:
        raise DriveLeoError(f"{path} is not UTF-8 text; save it as UTF-8 YAML.") from None
    if not isinstance(values, dict):
        raise DriveLeoError(f"{path} holds no settings; write them as `key: value` lines.")
    return {str(key): value for key, value in values.items()}


def read_settings(name: str, kind: str, _within: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Read a shipped name or a YAML file. Its `extends` key names another that supplies the rest."""
    names = shipped_names(kind)
    path = shipped_folder(kind) / f"{name}.yaml" if name in names else Path(name).expanduser()
    if name not in names and _within:
        path = _within[-1].parent / path
    if not path.is_file():
        raise DriveLeoError(
            f"{name!r} is not a YAML file or one of the shipped {kind} ({', '.join(names)})"
            + did_you_mean(name, names)
        )
    if path.resolve() in _within:
        raise DriveLeoError(f"{path} extends itself; remove the `extends` that leads back to it.")
    values = read_yaml(path)
    check_version(values.get("version", 1), SETTINGS_FORMAT_VERSION, path)
    if "extends" not in values:
        return values
    return read_settings(str(values.pop("extends")), kind, (*_within, path.resolve())) | values


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """`key=value` words as a dict. A value stays text unless it is a list, a mapping or `null`."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key.strip():
            raise DriveLeoError(f"{word!r} is not a setting; write it as key=value, with no space around =.")
        structured = text == "null" or (text.startswith(("[", "{")) and not key.endswith("prompt"))
        try:
            overrides[key.strip()] = yaml.safe_load(text) if structured else text
        except yaml.YAMLError:
            raise DriveLeoError(f"{word!r} is not a valid list; write it as key=[a,b].") from None
    return overrides


def with_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with dotted keys set. A number steps into a list, as in `encoders.1.source`."""
    result = copy.deepcopy(dict(values))
    for key, value in overrides.items():
        holder: Any = result
        *path, last = key.split(".")
        try:
            for part in path:
                holder = holder[int(part)] if isinstance(holder, list) else holder.setdefault(part, {})
            holder[int(last) if isinstance(holder, list) else last] = copy.deepcopy(value)
        except (ValueError, IndexError, TypeError, AttributeError):
            raise DriveLeoError(f"{key} leads to no setting; lists are numbered from 0.") from None
    return result
