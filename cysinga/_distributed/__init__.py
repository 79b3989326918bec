"""Training on several processes, the ranks of an MPI job."""
