"""Knowledge distillation. Configs name these classes by dotted type, so only those configs import timm."""
