from fpsim.cli import main

main()
