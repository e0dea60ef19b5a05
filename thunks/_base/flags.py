"""Reading the options that are letters or booleans."""


def letter(name: str, argument: str, value: object, choices: str = "NTC") -> str:
    """A flag in upper case."""
    if not isinstance(value, str) or value.upper() not in list(choices):
        options = ", ".join(map(repr, choices))
        raise ValueError(f"{name}: {argument} is {value!r}. Choose from {options}.")
    return value.upper()


def boolean(name: str, argument: str, value: object) -> bool:
    """Refuses the likes of `lower="U"`, which would count as true."""
    if value not in (True, False):
        raise ValueError(f"{name}: {argument} is {value!r}. Choose True or False.")
    return bool(value)


def axes(letters: str, trans: str) -> str:
    """The axes of a matrix that has the axes `letters` once it is oriented."""
    return letters if trans == "N" else letters[::-1]
