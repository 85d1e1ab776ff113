from kakure.cli import main

main()
