"""The networks of the `models` suite: described once, and written in each framework."""
