"""From cells to what will be measured: prompts, launchers, runs and their entries."""
