"""The `mixr` command."""
