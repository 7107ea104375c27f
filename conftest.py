"""The plugin loads by its entry point. This puts the checkout on the path, for `tests.support`."""
