"""CSV and JSON as rows of text, and what their names, numbers and times mean. Request logs and GPU logs share it."""
