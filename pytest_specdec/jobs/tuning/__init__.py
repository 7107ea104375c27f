"""`specdec tune`: the settings to try, the search among them, and its answer."""
