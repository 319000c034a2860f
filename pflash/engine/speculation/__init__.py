"""Guesses at the next tokens, which the target checks in one pass. No guess changes what is generated."""
