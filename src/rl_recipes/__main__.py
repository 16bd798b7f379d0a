from rl_recipes.cli import main

main()
