"""`pflash eval`: what compression costs in evidence and answers, beside simpler ways to shorten a prompt."""
