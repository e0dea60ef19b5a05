"""`memoize` and its stores, `cached_property` and `lru_cache`."""
