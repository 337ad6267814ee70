"""What msSanitizer writes: the recorder's buffer and packets, the record log, and the report."""
