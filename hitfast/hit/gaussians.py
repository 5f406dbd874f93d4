from hitfast.nn import NestedGaussians

__all__ = ["NestedGaussians"]
