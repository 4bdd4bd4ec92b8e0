"""What the algorithms learn from: steps as they happened, whole episodes, and replay."""
