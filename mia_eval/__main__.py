from mia_eval.cli import main

main()
