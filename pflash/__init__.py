"""Prompt compression for long contexts. The names in `__all__` are the public API; every submodule is private."""

import pkgutil

# Python started in a checkout imports this folder, which lacks the compiled module. Look in the installed copy too.
__path__ = pkgutil.extend_path(__path__, __name__)

from pflash.compression.compressor import Compressor
from pflash.errors import PflashError

__all__ = ["Compressor", "PflashError"]
