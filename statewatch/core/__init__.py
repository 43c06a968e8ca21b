"""What every other package builds on: rows, changes and runs as plain values, and their text."""
