"""How other instrumentations describe a call, one file each."""
