"""The ops in float64 NumPy. These modules share no code with the rest of jax_mkl."""
