"""Errors that JAX tells apart only by their wording."""


def lacks_forward_mode(error: Exception) -> bool:
    """Whether JAX says that a `jax.custom_vjp` has no forward mode."""
    return "custom_vjp function" in str(error)


def lacks_derivative(error: Exception) -> bool:
    """Whether JAX says that a derivative does not exist, rather than that a rule failed."""
    phrases = "do not support JVP", "Reverse-mode differentiation does not work"
    return lacks_forward_mode(error) or any(phrase in str(error) for phrase in phrases)
