"""The normalisation that a model learned under, which gives its inputs their meaning."""
