"""Made-up data with a known truth."""
