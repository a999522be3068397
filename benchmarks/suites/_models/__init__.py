"""The networks of the `models` suite: written once, on layers that each framework supplies."""
