"""This package holds the commands `mixr` and `mixr-translate`."""
