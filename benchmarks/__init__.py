"""Speed beside the peers, and the commands behind the published scores."""

import os

# For child processes. Importing a script or torch adds variables, which must not reach a peer or another commit.
USER_ENVIRONMENT = dict(os.environ)
