"""What does speculation save in a whole session? Counts times costs."""
