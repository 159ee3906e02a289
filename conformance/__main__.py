import sys

from attn_conformance.cli import main

sys.exit(main())
