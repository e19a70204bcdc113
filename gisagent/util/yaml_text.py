"""YAML from users, read within limits and without YAML 1.1's guesses at types."""

import json
from typing import Any

from gisagent.util.errors import UsageError

MAX_DEPTH = 20


def parse_yaml(text: str, shown: str) -> Any:
    """Lists, dicts and scalars; an unquoted ``01:00.0`` or ``4.10`` stays the text it was."""
    try:
        return json.loads(text, parse_float=str, parse_int=str, parse_constant=str)
    except (ValueError, RecursionError):
        pass
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        depth = 0
        for event in yaml.parse(text, loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                raise UsageError(
                    f"{shown} has an alias, or is nested over {MAX_DEPTH} deep. Write it out flat."
                )
        return yaml.load(text, loader)
    except (yaml.YAMLError, UnicodeError) as error:
        raise UsageError(
            f"{shown} is not YAML: {' '.join(str(error).split())}. Mend that line."
        ) from None
