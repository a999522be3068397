"""The models of the suites on inference, and the engines that serve them."""
