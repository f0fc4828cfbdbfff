"""Config overrides (`--cfg-options`). Each override either takes effect or raises an error."""
