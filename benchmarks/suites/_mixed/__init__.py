"""The networks of `mixed_models`, once in each framework. Their layers have the same names."""
