"""Pure functions from records to estimates and verdicts. docs/method.md explains them."""
