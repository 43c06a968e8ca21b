"""What `statewatch instrument` loads into an application, so that its SQL names the run.

It runs in the application's own environment, so it needs only the standard library of Python 3.9.

OpenTelemetry's instrumentation does not serve here. It would have to be installed there, it has no
SQL comment for asyncpg or for the WAL, a thread keeps its starter's context for good, and an
application's sampler or propagator would decide whether a write is seen. The two run side by side.
"""

from statewatch.instrument.origins import acting_for, current_run

__all__ = ["acting_for", "current_run"]
