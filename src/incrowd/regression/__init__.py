"""Generalised linear models, fitted through the private session."""
