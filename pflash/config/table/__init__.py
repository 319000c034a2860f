"""The table of settings, a topic to a file. `Settings` joins them."""
