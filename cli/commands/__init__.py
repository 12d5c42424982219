"""One module for each subcommand. They parse flags, call the engine and print."""
