"""Writing tables of predictions in the formats of other tools."""
