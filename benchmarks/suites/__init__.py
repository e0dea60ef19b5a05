"""One module for each suite. Its `run(quick)` yields results."""
