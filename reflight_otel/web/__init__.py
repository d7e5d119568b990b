"""What `reflight serve` serves."""
