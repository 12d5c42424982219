"""Running a command as several MPI ranks."""
