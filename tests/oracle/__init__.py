"""Single-operator models, with the outputs that LiteRT and TFLite Micro give for them."""

from .case import Case, Graph, Op, Tensor, const, feed, literal, options, out, state

__all__ = ["Case", "Graph", "Op", "Tensor", "const", "feed", "literal", "options", "out", "state"]
