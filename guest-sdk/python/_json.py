"""Arguments and results, which travel as JSON."""

import base64
import dataclasses
import json
import pickle
from datetime import date
from decimal import Decimal
from typing import Any
from uuid import UUID

_EXACT = "$python"


def _plain(value: object) -> object:
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, set | frozenset):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


dumps = json.JSONEncoder(default=_plain, allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode


def dump_part(value: object) -> str:
    """A result on its way to `reduce`, which gets it back as it is, though JSON has no decimals, tuples or int keys."""
    try:
        text = dumps(value)
    except TypeError:
        text = "null"
    if _EXACT not in text and _is_same(json.loads(text), value):
        return text
    return f'{{"value":{text},"{_EXACT}":"{base64.b64encode(pickle.dumps(value)).decode()}"}}'


def load_part(text: str | bytes) -> Any:
    """Only for the job's own code, since it unpickles."""
    part = json.loads(text)
    return pickle.loads(base64.b64decode(part[_EXACT])) if type(part) is dict and _EXACT in part else part


def shown(part: Any) -> Any:
    """A result before `reduce`, for its caller."""
    return part["value"] if type(part) is dict and part.keys() == {"value", _EXACT} else part


def _is_same(read: Any, value: Any) -> bool:
    if type(read) is not type(value):
        return False
    if type(read) is dict:
        return list(read) == list(value) and all(map(_is_same, read.values(), value.values()))
    return all(map(_is_same, read, value)) if type(read) is list else True
