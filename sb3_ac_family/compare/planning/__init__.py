"""From what the user asked for to experiments, each checked before the first run."""
