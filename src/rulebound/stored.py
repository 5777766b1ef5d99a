"""The fixed names under which a pickle holds the parts of a model or a result, so that their files may move.

Programs have no other use for them. `stored.pyi` is the list: add to it, but remove nothing.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("rulebound", __file__)
