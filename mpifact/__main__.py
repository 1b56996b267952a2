from mpifact.cli.main import main

main()
