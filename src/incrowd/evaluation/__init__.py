"""Exact measures of usefulness and risk on typed frames. None of them is private."""
