"""Look after a host: doctor and gc."""
