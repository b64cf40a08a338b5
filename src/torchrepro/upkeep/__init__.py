"""Look after a host: `doctor` checks it, and `gc` frees its disk."""
