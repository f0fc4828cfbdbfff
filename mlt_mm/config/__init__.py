"""Loading configs, applying overrides, and building from untrusted configs."""
