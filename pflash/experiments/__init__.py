"""Lucebox's alternatives to the default pass. Each is a strategy in its own file, and `choosing` picks them."""
