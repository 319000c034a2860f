"""From a chat to the shorter prompt that the target reads. `pipeline.py` tells the story."""
