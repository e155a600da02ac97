"""The fitted model, its explanation and its file format."""

from gqda._model.model import restore_model as _from_arrays  # named by the pickles of gqda 0.1.0

__all__ = ["_from_arrays"]
