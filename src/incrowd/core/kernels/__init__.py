"""Exact sums over people. Nothing here adds noise, so nothing here may leave."""
