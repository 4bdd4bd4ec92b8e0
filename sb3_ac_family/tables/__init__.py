"""Tables of averaged returns."""
