"""General helpers that know nothing of GPUs: files, text, parsers, threads and messages."""
