"""JSON files that users write, checked against a pydantic model."""

import json
from pathlib import Path
from typing import TypeVar

import pydantic

from pflash.errors import SettingsError

T = TypeVar("T", bound=pydantic.BaseModel)


def read_json_file(path: Path, model: type[T]) -> T:
    """Editors may add a byte-order mark, or save as UTF-16."""
    try:
        data = path.read_bytes()
        return model.model_validate_json(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise SettingsError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text") from None
    except pydantic.ValidationError as error:
        raise SettingsError(f"{path}: {describe_problems(error)}") from None


def describe_problems(error: pydantic.ValidationError, whole: str = "") -> str:
    """`whole` names the input, for a problem that is not in one field."""
    places = ((".".join(map(str, item["loc"])) or whole, item["msg"]) for item in error.errors()[:5])
    return "; ".join(f"{place}: {problem}" if place else problem for place, problem in places)
