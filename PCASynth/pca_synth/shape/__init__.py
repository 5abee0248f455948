"""Statistical models of how a template's shape and appearance vary over a population."""
