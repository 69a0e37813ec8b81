"""Write jobs that run where the rows are. `wasmgrid.guest.testing` runs them with no cluster."""

from ._context import Cache, Context, Row, Transaction, WritableCache
from ._filter import Condition, col
from ._jobs import Job, job
from .errors import AlreadyExists, Error, NotFound, Refused

__all__ = [
    "AlreadyExists",
    "Cache",
    "Condition",
    "Context",
    "Error",
    "Job",
    "NotFound",
    "Refused",
    "Row",
    "Transaction",
    "WritableCache",
    "col",
    "job",
]
