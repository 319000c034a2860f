"""Records of what was selected and served, and running them again."""
