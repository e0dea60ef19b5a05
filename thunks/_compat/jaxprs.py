"""Callbacks in a jaxpr."""

from thunks._compat.programs import Equation


def is_callback(eqn: Equation) -> bool:
    return "callback" in eqn.primitive.name


def called_back(parameter: object) -> object:
    """The user's function, if this is the parameter of a callback that holds it."""
    return getattr(parameter, "callback_func", None)
