"""Schedule requests over servers, audit divergences, and sample the machine."""
