"""What trtq needs of the machine: atomic files, progress and threads."""
