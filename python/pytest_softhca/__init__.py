"""softhca's pytest plugin. `Softhca` is the type of its fixture."""

from .fixture import Softhca

__all__ = ["Softhca"]
