"""``freeze`` with ``dtype=int8``. ``workflow.py`` has the steps in their order."""
