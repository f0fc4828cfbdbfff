"""The hooks that MLTRunner registers."""
