"""Labelled data for `calibrate`, `train` and `eval`: reading it, making it, and composing prompts from it."""
