"""The stub: a request probe that never finds anything, so that its fallbacks can be tried without a file."""

import math

from pflash.compression.assets.probes import RequestProbe

STUB_PROBE = RequestProbe(None, math.inf)
