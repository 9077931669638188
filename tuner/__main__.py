"""`python -m tuner` is the `tuner` command."""

from .cli.app import main

if __name__ == "__main__":
    main()
