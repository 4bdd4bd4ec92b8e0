"""The version of the code behind a run: releases of packages, and hashes of the user's source text."""
