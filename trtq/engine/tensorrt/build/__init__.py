"""Building an engine in a child process, and reading what the compiler made of it."""
