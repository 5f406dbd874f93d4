from hitfast.cli import main

main()
