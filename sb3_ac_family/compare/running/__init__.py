"""Training and scoring runs, each in a child process of this machine or of a Dask worker."""
