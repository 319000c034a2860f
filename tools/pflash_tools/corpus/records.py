"""The JSONL files of questions and of requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import pydantic

from pflash.config.json_files import describe_problems
from pflash.errors import RequestError
from pflash_tools.json_lines import read_json_lines

_Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]


class Passage(pydantic.BaseModel, frozen=True, coerce_numbers_to_str=True):
    title: str = ""
    text: Annotated[str, pydantic.StringConstraints(strip_whitespace=True)]


class Question(pydantic.BaseModel, frozen=True, coerce_numbers_to_str=True):
    question: _Text
    answers: tuple[str, ...] = ()
    passages: tuple[Passage, ...]
    gold: Annotated[tuple[pydantic.StrictInt, ...], pydantic.Field(min_length=1)]

    @pydantic.model_validator(mode="after")
    def _check_gold(self) -> "Question":
        if not all(0 <= index < len(self.passages) for index in self.gold):
            raise ValueError(f"gold must count from 0 among the {len(self.passages)} passages")
        return self


class RequestRecord(pydantic.BaseModel, frozen=True):
    request: _Text
    context: str = ""


@dataclass(frozen=True)
class DataSet:
    name: str
    questions: list[Question] = field(default_factory=list)
    requests: list[RequestRecord] = field(default_factory=list)


def read_data_sets(files: Sequence[str]) -> list[DataSet]:
    """A set is named after its file, up to the first dot."""
    sets: dict[str, DataSet] = {}
    for file in dict.fromkeys(files):
        name = Path(file).name.lstrip(".").partition(".")[0]
        data = sets.setdefault(name, DataSet(name))
        count = len(data.questions) + len(data.requests)
        for where, record in read_json_lines(file):
            _add(data, where, record)
        if len(data.questions) + len(data.requests) == count:
            raise RequestError(f"{file} has no records")
    return list(sets.values())


def _add(data: DataSet, where: str, record: object) -> None:
    if not isinstance(record, dict) or not record.keys() & {"question", "request"}:
        raise RequestError(f'{where}: each line must be an object with "question", "passages" and "gold", or "request"')
    try:
        if "question" in record:
            data.questions.append(Question.model_validate(record))
        else:
            data.requests.append(RequestRecord.model_validate(record))
    except pydantic.ValidationError as error:
        raise RequestError(f"{where}: {describe_problems(error)}") from None
