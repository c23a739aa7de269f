"""Synthetic histories: several rows a person, over time or not."""
