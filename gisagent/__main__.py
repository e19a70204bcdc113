from gisagent.cli.main import main

main()
