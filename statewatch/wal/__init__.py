"""Capture from the write-ahead log: setting it up, and reading it."""
