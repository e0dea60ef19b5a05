"""Plain tools that every other package uses: flat lists, names, and caches."""
