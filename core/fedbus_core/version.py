"""The release, as in pyproject.toml. Reading the metadata would slow every start."""

RELEASE = "0.2.0"
