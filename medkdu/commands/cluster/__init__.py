"""`medkdu submit` and `medkdu status`: a study or a sweep as Slurm's jobs."""
