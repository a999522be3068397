"""LSTM and GRU layers: dense products over all steps at once, around one call for the steps."""
