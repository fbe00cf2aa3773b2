"""Running safely: whole files, output folders, receipts, workers, progress and timing."""
