"""Cases, assertions, promotion, repeated runs, statistics, the gate and the judge."""
