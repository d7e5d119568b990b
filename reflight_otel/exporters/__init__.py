"""Where spans go: the journal and the recording file."""
