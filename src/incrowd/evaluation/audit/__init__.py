"""Reruns of methods that measure them and release nothing."""
