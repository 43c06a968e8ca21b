"""The fault drill. docs/results.md has its figures, and `checks.py` what must hold.

It starts a private PostgreSQL with fsync on, and two sidecars with a 2 s lease: one `serial`, one
`tagged`. Each has an MCP tool server with a pool, and is restarted when it dies. Eight agents work
through plain and held runs. Some writes name no run, and one in five is forbidden. A proxy between
each sidecar and PostgreSQL places faults at a COMMIT, and two faults in five are followed by the
next before the sidecar has recovered. A failover is to a streaming standby, and the full ledger is
a trigger that fails as a full disk does. The seed fixes the faults and plans, not their timing.
"""
