"""The importer's entries, a module for each family of ops. Importing this registers them all.

The default domain is at the top, other domains are in `contrib` and `ml`, and shared helpers are in `common`.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
