"""What a replayed command loads at its start. This folder is put on its PYTHONPATH, so it holds nothing else."""
