from gpubench.infra.program import main

main()
