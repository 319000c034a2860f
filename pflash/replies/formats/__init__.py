"""One reader for each way in which templates have a model write its calls."""
