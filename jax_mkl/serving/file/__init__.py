"""The file that ``Frozen.save`` writes and ``load`` reads. docs/reference/serving.md defines it."""
