"""From scores to the spans that are kept."""
