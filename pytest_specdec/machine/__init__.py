"""This machine: its devices, the processes that we run on it, and its readings."""
