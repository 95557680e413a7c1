"""From strata.toml, recordings and tuning files to the list of what a cell must hold."""
