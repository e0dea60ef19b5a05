"""Run `python -m benchmarks --list`."""
