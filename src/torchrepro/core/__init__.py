"""Values and files that every layer shares: config, plans, records, errors."""
