from playhead.cli.app import main

main()
