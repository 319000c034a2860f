"""The oracle: a grid configuration whose query and pins are read from labels, as a ceiling for the others."""

from pathlib import Path

import pydantic

from pflash.compression.scoring.inquiry import Asked, Inquiry, rows_of
from pflash.config.json_files import read_json_file
from pflash.errors import PflashError
from pflash.prompt.prompt import Span


class Oracle(pydantic.BaseModel):
    query: list[tuple[pydantic.StrictInt, pydantic.StrictInt]] = pydantic.Field(min_length=1)
    pin: list[tuple[pydantic.StrictInt, pydantic.StrictInt]] = []

    def ask(self, inquiry: Inquiry, with_pins: bool) -> Asked:
        rows = rows_of(Span(*pair) for pair in self.query)
        pins = tuple(Span(*pair) for pair in self.pin if with_pins)
        if inquiry.breaks_budget(pins):
            return Asked(rows, details={"fallback": "oracle_pin_exceeds_budget"})
        return Asked(rows, pins)


def read_oracle(folder: Path | None, name: str, length: int) -> tuple[Oracle | None, str]:
    """For a prompt of that fingerprint and length; or why there is none."""
    if folder is None:
        return None, "no_oracle_dir"
    if not (path := folder / f"{name}.json").exists():
        return None, "no_oracle_file"
    try:
        oracle = read_json_file(path, Oracle)
    except PflashError as error:
        return None, str(error)
    if bad := [span for span in oracle.query + oracle.pin if not 0 <= span[0] < span[1] <= length]:
        return None, f"{path}: {list(bad[0])} is not a span of the prompt's {length} tokens"
    return oracle, ""
