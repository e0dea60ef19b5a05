"""The portable back end: plain JAX, for any platform. It calls no kernel, and so no native code."""
