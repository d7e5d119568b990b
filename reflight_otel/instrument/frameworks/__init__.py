"""Agent frameworks, caught where they dispatch a tool: one file each."""
