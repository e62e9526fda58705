"""Loading the simulations' portable actors, which need only NumPy."""

from .common.simulation.actor import Actor, load_actor

__all__ = ["Actor", "load_actor"]
