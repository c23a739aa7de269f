"""The trusted base: the private session, its budget, its noise and its backends."""
