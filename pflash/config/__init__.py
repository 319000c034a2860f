"""Settings. Nothing outside this package reads the environment."""
