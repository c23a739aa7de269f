"""Relations that hold in nearly every row: found privately, and kept in every synthetic row."""
