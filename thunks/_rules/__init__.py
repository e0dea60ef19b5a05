"""`custom_vjp` and the machinery under it. notes/engine.md is the map."""
