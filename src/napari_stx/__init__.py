"""From raw multi-round images to molecules, cells and spatial analyses.

Every method is an attribute of this package (``napari_stx.moran``). The names are listed in
``__init__.pyi`` and load on first use, so importing the package is instant.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
