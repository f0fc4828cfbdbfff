"""A toy task that regresses one number per image. test_new_task.py adds it to `mlt_mm.tasks`."""

SCOPE = "mmengine"
