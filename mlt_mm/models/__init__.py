"""The registered backbone, neck and weight initializer."""
