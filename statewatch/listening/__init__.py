"""Serving HTTP to clients that may be slow or odd, for the run API and for metrics."""
