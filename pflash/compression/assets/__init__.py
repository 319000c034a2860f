"""The trained files that read a drafter: the scoring head, the probes and the stage-2 combiner."""
