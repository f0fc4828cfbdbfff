"""Optimizer construction, mixed precision and learning rate schedules."""
