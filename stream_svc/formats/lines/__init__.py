"""Event lines, and the ordering of rows that every format of lines shares."""
