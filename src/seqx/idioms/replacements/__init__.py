"""Functions that cannot be captured as written, or that hide a fused op, and what is traced in their place.

A name or a signature only nominates a function. Capture replaces it if it finds that it computes the same.
Chunked scans have no entries: capture finds them by what they do, and tries the `recurrences`.
"""

from collections.abc import Callable, Iterable

from seqx.idioms.replacements import associative_scan, geometric, linear_scan
from seqx.idioms.replacements.entry import Candidate, Replacement

# Each gives the replacements that may fit a candidate. The first that holds is used.
ENTRIES: tuple[Callable[[Candidate], Iterable[Replacement]], ...] = (
    linear_scan.for_pscan,
    associative_scan.for_associative_scan,
    geometric.for_seq_start,
    geometric.for_weighting,
)
