"""What the kernel checks read: the sanitizer's files and PyPTO's graph dumps."""
