"""What the user has asked of glibc's allocator, through its own variables."""

import os
from collections.abc import Mapping


def is_chosen(parameter: str, environment: Mapping[str, str] = os.environ) -> bool:
    """`parameter` is named as among glibc's tunables, such as arena_max."""
    variable = f"MALLOC_{parameter.upper()}" + "_" * (not parameter.startswith("arena"))
    return variable in environment or f"glibc.malloc.{parameter}=" in environment.get("GLIBC_TUNABLES", "")
