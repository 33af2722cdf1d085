"""The same program as the installed `hydra-launch`."""

from hydra_launch.commands.cli import main

if __name__ == "__main__":
    main()
