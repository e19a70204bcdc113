"""YAML from users, read within limits and without YAML 1.1's guesses at types."""

import json
from collections.abc import Iterable
from typing import Any

from gisagent.util.errors import UsageError
from gisagent.util.text import quoted

MAX_DEPTH = 20


def parse_yaml(text: str, shown: str) -> Any:
    """Lists, dicts and scalars; an unquoted ``01:00.0`` or ``4.10`` stays the text it was."""

    def unique(pairs: Iterable[tuple[str, Any]], place: str = "") -> dict[str, Any]:
        table = {}
        for key, value in pairs:
            if key in table:
                raise UsageError(f"{shown} has the key {quoted(key)} twice{place}. Keep one.")
            table[key] = value
        return table

    try:
        return json.loads(
            text, parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=unique
        )
    except (json.JSONDecodeError, RecursionError):
        pass
    import yaml

    class Loader(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            table = super().construct_mapping(node, deep)
            place = f" in the block that starts on line {node.start_mark.line + 1}"
            unique(((key.value, None) for key, _ in node.value), place)
            return table

    try:
        depth = 0
        for event in yaml.parse(text, Loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                raise UsageError(
                    f"{shown} has an alias, or is nested over {MAX_DEPTH} deep. Write it out flat."
                )
        return yaml.load(text, Loader)
    except (yaml.YAMLError, UnicodeError) as error:
        raise UsageError(
            f"{shown} is not YAML: {' '.join(str(error).split())}. Fix that line."
        ) from None
