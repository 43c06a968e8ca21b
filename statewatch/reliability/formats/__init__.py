"""The result files that benchmarks write, read as attempts."""
