from tfl.cli.main import main

main()
