from benchmarks.speed.training import main

main()
