"""What a job reads: its model, its data and the source of its reward."""
