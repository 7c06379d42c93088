from meanfield.cli import main

main()
