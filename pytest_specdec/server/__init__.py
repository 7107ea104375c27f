"""Find or install a build, translate its flags, run the process, speak HTTP."""
