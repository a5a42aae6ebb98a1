"""PTX text as plain data."""
