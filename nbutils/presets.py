"""Parameter files: finding them, and layering changes over them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from nbutils import strict_yaml
from nbutils.errors import UnlearnError, unknown_name
from nbutils.files import resolve_path
from nbutils.params import Params, validate
from nbutils.strict_yaml import MAX_BYTES, Unquoted, parse_as_written, typed
from nbutils.text import check_encoding, decode

_Name = tuple[str, ...]  # ("pcgu", "k") for pcgu.k
_OWN_ENCODING = re.compile(rb"""^encoding: +["']?(?!null)([\w-]+)""", re.MULTILINE)


def load_params(preset: str | Path | None, changes: Mapping[str, Any] | None = None) -> Params:
    """Read a preset or parameter file, apply changes (keys may be dotted), and validate."""
    changes = changes or {}
    encoding = str(changes.get("encoding") or "")
    start = _read(str(preset), (), encoding) if preset else {}
    for key, value in changes.items():  # in turn, so that the later of two spellings wins
        start = _layered(start, {key: value}, "Bad parameters")
    params = validate(start)
    check_encoding(params.encoding)
    return params


def plain_values(value: Any) -> Any:
    """A function's settings, with paths as the text that a parameter file would hold."""
    if isinstance(value, dict):
        return {name: plain_values(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain_values, value))
    return str(value) if isinstance(value, Path) else value


def bundled(name: str) -> Path:
    """`notebooks`, `params` or `solutions`, as shipped in an installed package or a checkout."""
    package = Path(__file__).parent
    installed = package / "_bundled" / name
    return installed if installed.is_dir() else package.parent / name


def _find(preset: str, beside: Path | None) -> Path:
    folders = [resolve_path("params"), bundled("params")]
    candidates = [beside / preset] if beside else []
    candidates += [resolve_path(preset), *(folder / f"{preset}.yaml" for folder in folders)]
    for path in candidates:
        if path.is_file():
            return path.resolve()
    names = sorted({path.stem for folder in folders for path in folder.glob("*.yaml")})
    raise UnlearnError(f"No such parameter file or preset: {unknown_name(preset, names)}")


def _read(preset: str, children: tuple[Path, ...], encoding: str) -> dict[str, Any]:
    path = _find(preset, children[-1].parent if children else None)
    if path in children:
        raise UnlearnError(f"{path} names itself as its preset, directly or through another file.")
    if path.stat().st_size > MAX_BYTES:
        raise UnlearnError(f"{path} is over {MAX_BYTES:,} bytes: too large for a parameter file.")
    raw = path.read_bytes()
    if not encoding and (stated := _OWN_ENCODING.search(raw)):
        encoding = stated[1].decode()
    # Text pasted from a web page brings no-break spaces, which YAML does not take for spaces.
    values = parse_as_written(decode(raw, path, encoding).replace("\xa0", " "), str(path))
    if not isinstance(values, dict):
        raise UnlearnError(f"{path} should hold lines such as 'model: distilbert/distilgpt2'.")
    parent = values.pop("preset", None)
    below = _read(str(parent), (*children, path), encoding) if parent else {}
    return _layered(below, values, str(path))


def _layered(merged: dict[str, Any], above: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return `merged`, changed in place, with the settings in `above` laid over it."""
    given: dict[_Name, Any] = {}
    for name, value in _settings(above, (), origin):
        if name in given and given[name] != value:
            raise UnlearnError(f"{origin}: '{'.'.join(name)}' is given twice. Keep one.")
        given[name] = value
    # Outer names first: an empty block clears what is below it, but not what is given beside it.
    for name in sorted(given, key=len):
        block = merged
        for depth, part in enumerate(name[:-1], 1):
            if given.get(name[:depth]) not in (None, {}):
                raise UnlearnError(
                    f"{origin}: '{'.'.join(name[:depth])}' is given twice. Keep one."
                )
            block[part] = dict(block[part]) if isinstance(block.get(part), dict) else {}
            block = block[part]
        # A plug-in's empty block changes nothing, but is kept so that its name gets checked.
        if given[name] is None and len(name) == 1 and _type_of(name) is Any:
            block.setdefault(name[0], {})
        else:
            block[name[-1]] = given[name]
    return merged


def _settings(block: Mapping[str, Any], outer: _Name, origin: str) -> Iterator[tuple[_Name, Any]]:
    """Each value under its full name, however that was written."""
    for key, value in block.items():
        name = (*outer, *str(key).split("."))
        where, wanted = f"{origin}: {'.'.join(name)}", _type_of(name)
        is_block = hasattr(wanted, "model_fields") or get_origin(wanted) is dict
        may_be_block = is_block or (wanted is Any and len(name) == 1)
        if may_be_block and isinstance(value, str) and value.lstrip().startswith("{"):
            value = parse_as_written(value, where)  # from papermill's -p
        is_plugins_own = wanted is Any and len(name) > 1  # its keys are data, dots and all
        if isinstance(value, Mapping) and value and not is_plugins_own:
            yield from _settings(value, name, origin)
        elif value is not None or not is_block:
            yield name, _converted(value, wanted, where)


def _type_of(name: _Name) -> Any:
    """What `Params` wants under this name. `Any` if it does not say, as for a plug-in's setting."""
    wanted: Any = Params
    for part in name:
        if field := getattr(wanted, "model_fields", {}).get(part):
            wanted = _bare(field.annotation)
        else:
            wanted = _bare(get_args(wanted)[1]) if get_origin(wanted) is dict else Any
    return wanted


def _bare(annotation: Any) -> Any:
    """A type without its limits and its `| None`."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated or (origin in (Union, UnionType) and parts[1:] == (NoneType,)):
        return _bare(parts[0])
    return type(parts[0]) if origin is Literal else annotation


def _converted(value: Any, wanted: Any, where: str) -> Any:
    """Read text as the type that its parameter wants, so that a folder may be named 1.10 or no."""
    if get_origin(wanted) is list and isinstance(value, str):
        value = parse_as_written(value if "[" in value else f"[{value}]", where)
    if isinstance(value, list):
        each = _bare(get_args(wanted)[0]) if get_origin(wanted) is list else Any
        return [_converted(item, each, where) for item in value]
    if wanted is str and type(value) in (int, float):
        raise UnlearnError(
            f"{where} is a name, but came as the number {value}. "
            "Put it in quotes, or give it to papermill with -r in place of -p."
        )
    if wanted is str and isinstance(value, str):
        return str(value)
    if wanted in (int, float) and isinstance(value, str):
        value = Unquoted(value.strip())
    if isinstance(value, Unquoted):
        _check_number(value, wanted, where)
    return typed(value)


def _check_number(text: str, wanted: Any, where: str) -> None:
    if wanted is not float and strict_yaml.THOUSANDS.fullmatch(text):
        readings = f"{text.partition('.')[0]} or {text.replace('.', '')}"
        raise UnlearnError(f"{where}: is {text} {readings}? Write it without the point.")
    if wanted in (int, float) and re.fullmatch(r"[-+\d.eE]+(,[-+\d.eE]+)+", text):
        raise strict_yaml.ambiguous_comma(text, where)
    if " " not in text:
        strict_yaml.check_commas(text, where)
