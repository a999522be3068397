"""``freeze`` and ``load``: a model whose weights are prepared once."""
