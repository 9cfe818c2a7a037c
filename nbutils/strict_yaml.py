"""YAML with limits, and without the rules that turn 010 into 8, or a folder's name into a date."""

import json
import re
import warnings
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import yaml

from nbutils.errors import UnlearnError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 10_000

THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\.000)+")  # 60.000 is 60 or 60000, by the country
_WHOLE = re.compile(r"[-+]?\d{1,100}(_\d{1,100}){0,9}")
_PREFIXED = re.compile(r"[-+]?0(x[\da-fA-F]{1,100}|o[0-7]{1,100}|b[01]{1,100})")
_DECIMAL = re.compile(r"[-+]?(\d+(_\d+)*(\.(\d+(_\d+)*)?)?|\.\d+)([eE][-+]?\d+)?")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_JOINED_BY_COMMAS = re.compile(r"(?<!\S)-?\d+(,\d+([eE]-?\d+)?)+(?=,? |$)")


class Unquoted(str):
    """A value as it was typed. Only its parameter can tell whether 1.10 is a number or a name."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"(~|null|Null|NULL|)\Z"), None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"<<\Z"), None)
_Loader.add_implicit_resolver("unquoted", re.compile(""), None)
_Loader.add_constructor("unquoted", lambda _, node: Unquoted(node.value))


def parse_yaml(text: str, origin: str) -> Any:
    """Plain values. What is not clearly a number or a switch stays text."""
    return typed(parse_as_written(text, origin))


def parse_as_written(text: str, origin: str) -> Any:
    """Like `parse_yaml`, but each unquoted value except null is left as `Unquoted`."""
    is_json = _is_json_object(text)
    if is_json:
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML not
    try:
        _check_nesting(text, origin)
        for node in dict.fromkeys(_nodes(yaml.compose(text, _Loader), origin)):
            if isinstance(node, yaml.CollectionNode) and node.flow_style and not is_json:
                check_commas(_entries(node), f"{origin}, line {node.start_mark.line + 1}")
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UnlearnError(f"{origin}, line {line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UnlearnError(f"{origin} is not valid YAML: {error}") from None


def typed(value: Any) -> Any:
    """`value` with each `Unquoted` in it as the number, switch or text that it looks like."""
    if isinstance(value, dict):
        return {str(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if _WHOLE.fullmatch(value):
        return int(value)
    if _PREFIXED.fullmatch(value):
        return int(value, 0)
    if _DECIMAL.fullmatch(value) and not THOUSANDS.fullmatch(value):
        return float(value)
    return _SWITCHES.get(value.lower(), str(value))


def check_commas(entries: str, where: str) -> None:
    """Refuse commas that may be decimal marks or separate thousands. 10,20 and 0,1,2 are lists."""
    for match in _JOINED_BY_COMMAS.finditer(entries):
        parts = match[0].lstrip("-").split(",")
        counts_up = len(parts) > 2 and all(float(a) < float(b) for a, b in pairwise(parts))
        if (
            any(re.match(r"0\d|\d+[eE]", part) for part in parts[1:])  # 1,000 or 2,5e-4
            or ("0" in parts[:-1] and not counts_up)  # 0,2
            or (len(parts) == 2 and match[0] != entries)  # 1,5 where other commas have a space
        ):
            # These are likelier to be lists, and earlier releases read them so.
            if "." not in entries and not re.fullmatch(r"0,1|[1-9]\d,[1-9]\d", match[0]):
                raise ambiguous_comma(match[0], where)
            warnings.warn(f"{where}: {match[0]} was read as a list, not a decimal.", stacklevel=2)


def ambiguous_comma(text: str, where: str) -> UnlearnError:
    return UnlearnError(
        f"{where}: is {text} one number or several? Write a decimal with a point (0.2), thousands "
        "with nothing between (1000), and a list with a space after each comma ([0, 2])."
    )


def _entries(node: yaml.Node) -> str:
    """What stands in brackets or braces, with a space after just those commas that had one."""
    items = node.value
    if isinstance(node, yaml.MappingNode):
        # {rate: 0,2} has a name 2 with no value.
        items = [value if value.value else key for key, value in items]
    text, end = "", None
    for item in items:
        if end is not None:
            text += "," if item.start_mark.index == end + 1 else ", "
        text += item.value if item.tag == "unquoted" else "_"
        end = item.end_mark.index
    # Braces hold no list, so a number with a comma never stands alone in them.
    return f"_, {text}" if isinstance(node, yaml.MappingNode) else text


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _check_nesting(text: str, origin: str) -> None:
    depth = 0
    for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise UnlearnError(f"{origin} is nested more than {MAX_DEPTH} levels deep.")
        if count > 2 * MAX_VALUES:
            raise UnlearnError(f"{origin} holds more than {MAX_VALUES:,} values.")


def _nodes(root: yaml.Node | None, origin: str) -> Iterator[yaml.Node | None]:
    """Yield each node, with aliases expanded. Refuse a repeated key, which YAML would allow."""
    waiting, seen = [root], 0
    while waiting:
        node = waiting.pop()
        seen += 1
        if seen + len(waiting) > MAX_VALUES:
            raise UnlearnError(f"{origin} expands to more than {MAX_VALUES:,} values.")
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            names = set()
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise UnlearnError(f"{origin}, line {line}: a name must be plain text.")
                if key.value in names:
                    raise UnlearnError(f"{origin}, line {line}: '{key.value}' is given twice.")
                names.add(key.value)
                waiting.append(value)
        yield node
