"""Putting back what a run changed.

`planning` folds the run's commits into what each record should be again, `script` writes the one
SQL program that checks, writes and verifies that, and `undoing` runs it and keeps the ledger
informed. A preview is that program rolled back, so it finds what an undo would.
"""
