"""Running a workload on one pod or many, under one budget."""
