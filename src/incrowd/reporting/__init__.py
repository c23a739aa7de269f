"""Pages that compare protected data with real data. They hold real figures, and stay internal."""
