from inferq_ops.cli import main

main()
