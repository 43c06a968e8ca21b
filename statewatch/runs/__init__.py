"""The one engine: every decision and every verdict is made here, whoever asks.

Changes come in two ways, both methods of `service.Runs`:

- `propose` takes a commit that is still pending, and may refuse it. The gate uses it.
- `observe` takes changes that have happened, and can only flag them. Probes use it.

`policy test` and `policy backtest` use both, with the store of `memory.py`.
"""
