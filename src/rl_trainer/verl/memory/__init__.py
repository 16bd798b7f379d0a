"""The exact GPU memory of a verl job, traced with no GPU. It all begins in `trace`."""
