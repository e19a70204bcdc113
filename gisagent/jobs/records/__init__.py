"""Records on disk, and what follows from one or from many merged."""
