"""Where the rows are held and scanned: one machine, or Spark."""
