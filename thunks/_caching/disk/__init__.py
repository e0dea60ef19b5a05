"""The folder behind a host store: its files, and the keys that they are named after."""
