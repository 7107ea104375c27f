"""The engines, a folder each. `pytest_specdec.engine` says what one must offer."""
