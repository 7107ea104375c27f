"""The jobs that the plugin and the command line both run."""
