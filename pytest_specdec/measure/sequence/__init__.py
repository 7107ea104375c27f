"""One seeded sequence of requests for two servers, with all that isn't a time compared."""
