"""The index of a recording, matching, ordering and divergence."""
