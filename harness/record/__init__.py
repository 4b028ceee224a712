"""`run.json`, and the row that is worked out from it."""
