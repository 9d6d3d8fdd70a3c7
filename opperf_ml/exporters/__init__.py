"""Tables of predictions, in the formats of other tools."""
