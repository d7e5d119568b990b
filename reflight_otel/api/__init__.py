"""The public functions, the instrumentor, and the wiring between the layers below."""
