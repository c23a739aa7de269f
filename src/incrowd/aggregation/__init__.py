"""Private counts, rates, means, totals and lifts, by segment."""
