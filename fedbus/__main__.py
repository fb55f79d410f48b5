from fedbus.cli.main import main

main()
