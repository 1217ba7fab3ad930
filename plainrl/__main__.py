"""python -m plainrl, or from any folder: python PATH/TO/CLONE/plainrl"""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:
        sys.path[0] = str(Path(__file__).resolve().parent.parent)
    from plainrl.cli import main

    main()
